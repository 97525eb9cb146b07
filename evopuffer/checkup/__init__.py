"""`evopuffer check`: what an env is, whether it behaves, how fast it is, and what to set for it."""
