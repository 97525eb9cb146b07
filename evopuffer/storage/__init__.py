"""Writes and reads a run's stored files. The formats are safetensors and JSON, carry a version, and hold no code."""
