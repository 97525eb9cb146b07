"""Builds a DIAMBRA Arena env from the two sections that a DIAMBRA Agents config has for it."""

import logging
from collections.abc import Mapping
from typing import Any

from evopuffer.envs.importing import load_installed
from evopuffer.errors import ConfigError


def diambra_arena(
    settings: Mapping[str, Any], wrappers_settings: Mapping[str, Any], env_index: int, render_mode: str | None = None
) -> Any:
    """Env number `env_index` connects to that engine of `diambra run`. Runs store this function's name."""
    arena = load_installed("diambra.arena")
    game_settings = _with_tuples(settings)
    if isinstance(name := game_settings.get("action_space"), str):
        if name.upper() not in ("DISCRETE", "MULTI_DISCRETE"):
            raise ConfigError(f"settings.action_space should be discrete or multi_discrete, not '{name[:40]}'")
        game_settings["action_space"] = getattr(arena.SpaceTypes, name.upper())
    game = arena.load_settings_flat_dict(arena.EnvironmentSettings, game_settings)
    wrappers = arena.load_settings_flat_dict(arena.WrappersSettings, _with_tuples(wrappers_settings))
    return arena.make(game.game_id, game, wrappers, render_mode=render_mode, rank=env_index, log_level=logging.WARNING)


def _with_tuples(settings: Mapping[str, Any]) -> dict[str, Any]:
    """DIAMBRA refuses a list where it declares a tuple."""
    keys = ("frame_shape", "characters", "ultimate_style")
    return {key: tuple(value) if key in keys and isinstance(value, list) else value for key, value in settings.items()}
