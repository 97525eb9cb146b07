"""PPO with all of its data on the stacked engine's device, for GPUs and for device envs. It loads PyTorch.

It computes what the modules in ppo/ compute on the host, but in tensors of fixed shapes, so that CUDA graphs can replay
it. P counts the members of a shape bucket, T the steps of a rollout, and N the columns that a member learns from.
"""
