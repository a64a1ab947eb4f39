"""Small tasks and a fast PPO, on which `seedsched trial` compares strategies."""
