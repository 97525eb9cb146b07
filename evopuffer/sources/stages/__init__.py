"""A curriculum's stages, on every kind of env."""
