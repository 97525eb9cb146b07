"""Device envs: batched simulators whose tensors stay on their device. Importing these modules loads PyTorch."""
