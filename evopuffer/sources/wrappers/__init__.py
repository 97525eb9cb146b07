"""The wrappers that a config can name."""
