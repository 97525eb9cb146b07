"""Stored formats: safetensors and JSON, versioned, and free of code."""
