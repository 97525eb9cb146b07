"""Weights & Biases, TensorBoard and the rest of Accelerate's trackers."""
