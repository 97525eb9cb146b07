"""The two implementations of ppo/learner.py, and the engine that chooses between them."""
