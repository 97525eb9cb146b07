"""Sources that step several envs as one: Gymnasium vector envs, envpool, and envs shaped like PufferEnv."""
