"""Training and evaluation on envs with several agents."""
