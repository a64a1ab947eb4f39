# What `make demo` trains: PPO on Procgen, in a minute or two on two cores. With Procgen's plain
# shapes and colours, a tiny network is enough.
curriculum:
  levels:
    - {env_name: coinrun, distribution_mode: easy, start_level: 0, num_levels: 200}
  strategy: frontier
train:
  algorithm: PaperPPO        # it shuffles every epoch, which RLlib's own PPO does not
  iterations: 40
  checkpoint_every: 20
  model: tiny
  normalize_returns: true
  evaluation: {before: true, every: 20, episodes: 100}
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 64
    train_batch_size_per_learner: 4096
    minibatch_size: 512
    num_epochs: 2
    lr: 0.001
    gamma: 0.99
    lambda_: 0.95
    clip_param: 0.2
    entropy_coeff: 0.01
    vf_loss_coeff: 0.25
    use_kl_loss: false
    grad_clip: 0.5
    env_config:
      use_backgrounds: false
      use_monochrome_assets: true
      restrict_themes: true
      paint_vel_info: true
