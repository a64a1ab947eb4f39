# The Procgen job that training.py times.
curriculum:
  levels:
    - {env_name: starpilot, distribution_mode: easy, start_level: 0, num_levels: 200}
  strategy: plr
train:
  model: small
  normalize_returns: true
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 32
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
    env_config: {use_backgrounds: false, num_threads: 0}
