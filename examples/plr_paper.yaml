# The settings of Prioritized Level Replay (Jiang et al., 2021) on one game, checked against the
# authors' code. It wants a GPU. This project has not run it to its end. The whole experiment,
# for a cluster of GPUs:
#   seedsched compare examples/plr_paper.yaml --games all --seeds 10 --out runs/plr_paper \
#       --set train.config.num_gpus_per_learner=1 --ray-address HOST:6379
#
# What still differs from that code:
# - A round's levels come from one distribution. There, staleness changes with each draw.
# - A level's scores of one round are averaged. There, the last one wins.
# - A level stays unseen until an episode on it has ended. There, until its first score.
# - The reward scale is updated once a batch, not at each step.
# - That scale is of returns discounted by gamma. There it is 0.99, whatever gamma is, so on
#   bigfish their value targets are up to five times as large.
# - A residual block gives x + f(x). There, an in-place ReLU makes that relu(x) + f(x).
# - A lane spends one step, which is not counted or trained on, on starting its next level.
# - RLlib standardises advantages together with one extra row for each episode.
# - Test levels are the same 1,000 each time. There, they are drawn anew.
curriculum:
  budget: 200
  levels:
    - {env_name: bigfish, distribution_mode: easy, start_level: 0, num_levels: 200}
  strategy: {name: plr, preset: paper, score: value_l1, staleness: 0.1, score_unfinished: true}
train:
  algorithm: PaperPPO
  total_steps: 25_000_000
  checkpoint_every: 50
  keep_checkpoints: 3
  model: impala_paper
  normalize_returns: true
  evaluation: {every: 250, episodes: 1000}
  config:
    num_env_runners: 8
    num_envs_per_env_runner: 8             # 64 environments
    train_batch_size_per_learner: 16384    # of 256 steps each
    minibatch_size: 2048                   # 8 minibatches
    num_epochs: 3
    lr: 0.0005
    gamma: 0.999
    lambda_: 0.95
    clip_param: 0.2
    entropy_coeff: 0.01
    vf_loss_coeff: 0.25                    # their 0.5, of half the squared error
    use_kl_loss: false
    grad_clip: 0.5
    num_gpus_per_learner: 0                # set 1 to learn on a GPU
    env_config: {terminate_on_time_limit: true}
