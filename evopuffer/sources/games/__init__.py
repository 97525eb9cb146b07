"""Envs with several agents: PettingZoo's two kinds, and native ones in their form."""
