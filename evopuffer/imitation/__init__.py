"""Starting from what a user already has: a rule, a dataset or a Stable-Baselines3 model."""
