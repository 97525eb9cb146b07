"""The settings of a run: their schema, and reading them from files and overrides."""
