# The settings of Prioritized Level Replay (Jiang et al., 2021) on one game. It wants a GPU, and
# has not been run to its end by this project. For another game:
#   seedsched train examples/plr_paper.yaml --out runs/leaper --set levels.0.env_name=leaper
curriculum:
  budget: 200
  levels:
    - {env_name: bigfish, distribution_mode: easy, start_level: 0, num_levels: 200}
  strategy: {name: plr, score: value_l1, transform: rank, temperature: 0.1, staleness: 0.1, max_probability: null}
train:
  total_steps: 25_000_000
  checkpoint_every: 50
  keep_checkpoints: 3
  model: impala
  normalize_returns: true
  evaluation: {every: 50, episodes: 100}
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
    vf_loss_coeff: 0.5
    use_kl_loss: false
    grad_clip: 0.5
    num_gpus_per_learner: 0                # set 1 to learn on a GPU
    env_config: {terminate_on_time_limit: true}
