"""The PyTorch engine: the population as one batched network."""
