# Procgen's ninja in hard mode. With plain shapes and colours, a tiny network learns it on a CPU.
# docs/evidence.md has results with these settings, from the suite's own PPO.
#   seedsched compare examples/compare_ninja.yaml --strategies uniform,frontier --out runs/ninja
curriculum:
  levels:
    - {env_name: ninja, distribution_mode: hard, num_levels: 200}
  strategy: frontier
train:
  algorithm: PaperPPO
  iterations: 160
  checkpoint_every: 40
  keep_checkpoints: 1
  model: tiny
  normalize_returns: true
  evaluation: {every: 160, episodes: 2000}
  config:
    num_env_runners: 0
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
    use_kl_loss: false
    grad_clip: 0.5
    env_config:
      use_backgrounds: false
      use_monochrome_assets: true
      restrict_themes: true
      paint_vel_info: true
      terminate_on_time_limit: true
