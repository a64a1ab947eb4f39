curriculum:
  metrics: [tilt]
  strategy: {name: "mine:UCB", exploration: 0.3}
  levels:
    - env_name: Pendulum-v1
      tasks_file: tasks.csv
      columns: [prior]  # for the strategy; the other columns are the task's parameters
      held_out_tasks: [{name: mars, g: 3.7}]
train:
  make_env: mine:make_env
  iterations: 30
  normalize_returns: true
  evaluation: {every: 10, episodes: 16}
  config:
    num_env_runners: 0
    num_envs_per_env_runner: 8
    train_batch_size_per_learner: 4000
    gamma: 0.95
    lr: 0.001
    num_epochs: 5
