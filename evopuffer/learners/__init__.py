"""Acting and PPO updates for many networks at once."""
