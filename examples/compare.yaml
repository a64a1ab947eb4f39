# MiniGrid's rooms, where the few levels that a beginner can win are 2% of all.
#   seedsched compare examples/compare.yaml --seeds 5 --out runs/compare
curriculum:
  levels:
    - {env_name: MiniGrid-MultiRoom-N2-S4-v0, num_levels: 4, success_return: 0.01}      # 2 rooms
    - {env_name: MiniGrid-MultiRoom-N4-S5-v0, num_levels: 196, success_return: 0.01}    # 6 rooms
  strategy: frontier
train:
  make_env: minigrid_env:make_rooms
  iterations: 80
  checkpoint_every: 40
  keep_checkpoints: 1
  evaluation: {every: 20, episodes: 150}
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 64
    train_batch_size_per_learner: 4096
    minibatch_size: 512
    num_epochs: 4
    lr: 0.001
    gamma: 0.99
    lambda_: 0.95
    clip_param: 0.2
    entropy_coeff: 0.04
    vf_loss_coeff: 0.5
    use_kl_loss: false
    grad_clip: 0.5
    model_config: {fcnet_hiddens: [128, 128], fcnet_activation: relu, vf_share_layers: true}
