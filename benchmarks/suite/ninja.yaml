# With plain shapes and colours, a tiny network learns this in minutes on one core.
curriculum:
  levels:
    - {env_name: ninja, distribution_mode: hard, num_levels: 200}
train:
  iterations: 160
  evaluation: {every: 40, episodes: 1000}
  config:
    num_envs_per_env_runner: 64
    train_batch_size_per_learner: 8192
    minibatch_size: 512
    num_epochs: 2
    lr: 0.001
    gamma: 0.99
    lambda_: 0.95
    clip_param: 0.2
    entropy_coeff: 0.01
    vf_loss_coeff: 0.25
    grad_clip: 0.5
    env_config:
      use_backgrounds: false
      use_monochrome_assets: true
      restrict_themes: true
      paint_vel_info: true
