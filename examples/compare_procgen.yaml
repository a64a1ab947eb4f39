# 200 easy levels of Procgen, sized for a CPU. See docs/evidence.md.
#   seedsched compare examples/compare_procgen.yaml --out runs/procgen
curriculum:
  levels:
    - {env_name: coinrun, distribution_mode: easy, num_levels: 200}
  strategy: frontier
train:
  iterations: 400
  checkpoint_every: 100
  keep_checkpoints: 1
  model: small
  normalize_returns: true
  evaluation: {every: 100, episodes: 500}
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 64
    train_batch_size_per_learner: 4096
    minibatch_size: 256
    num_epochs: 2
    lr: 0.001
    gamma: 0.99
    lambda_: 0.95
    clip_param: 0.2
    entropy_coeff: 0.01
    vf_loss_coeff: 0.5
    use_kl_loss: false
    grad_clip: 0.5
    env_config: {use_backgrounds: false, terminate_on_time_limit: true}
