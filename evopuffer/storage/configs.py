"""Reads configs that evopuffer may have written: a file that starts a new run, and a stored run's settings."""

from collections.abc import Mapping
from typing import Any

from evopuffer.config.loading import ConfigSource, load_config, load_settings
from evopuffer.config.schema import Config
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.storage import migrations


def read_config(source: ConfigSource, overrides: Mapping[KeyPath, Any] | None = None) -> Config:
    """Load a user's config. A file that an earlier release wrote keeps the meaning that it had."""
    return load_config(source, overrides, upgrade=migrations.upgraded_config_file)


def saved_config(settings: Mapping[str, Any]) -> Config:
    """Return the config of a run's stored settings, which list every key."""
    return load_settings(settings)
