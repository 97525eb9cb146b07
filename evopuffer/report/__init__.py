"""Observers of a run: its folder, the terminal and plots."""
