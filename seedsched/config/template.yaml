# yaml-language-server: $schema=seedsched.schema.json
curriculum:
  levels:
    - {env_name: starpilot, distribution_mode: easy, start_level: 0, num_levels: 200}
    # The levels may also be a list, a file beside this one, or seeds of a Gymnasium environment:
    # - {env_name: coinrun, distribution_mode: hard, seeds: [3, 17, 912]}
    # - {env_name: maze, distribution_mode: easy, file: levels.csv}
    # - {env_name: CartPole-v1, num_levels: 200}
  # frontier favours the levels that the agent wins only some of the time.
  # Others are uniform, plr, learnability, ... Options go beside the name: {name: plr, preset: paper}
  strategy: frontier
  seed: 0                      # also seeds RLlib

train:
  algorithm: PPO
  iterations: 20               # or total_steps
  checkpoint_every: 10
  model: small                 # impala is the papers' network, and wants a GPU
  normalize_returns: true
  evaluation: {every: 10, episodes: 32}    # on held-out levels
  config:                      # RLlib's own AlgorithmConfig keys
    num_env_runners: 2
    num_envs_per_env_runner: 16
    train_batch_size_per_learner: 4096
    minibatch_size: 512
    num_epochs: 2
    lr: 0.0005
    gamma: 0.999
    lambda_: 0.95
    clip_param: 0.2
    entropy_coeff: 0.01
    vf_loss_coeff: 0.5
    use_kl_loss: false
    grad_clip: 0.5
    env_config: {use_backgrounds: false}   # Procgen's own options
