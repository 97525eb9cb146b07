"""Finds where an env keeps its action mask, and reads masks and forced actions into the buffers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from evopuffer.config.sections import EnvConfig
from evopuffer.envs.buffers import FORCED, Buffers
from evopuffer.envs.spaces.actions import (
    FORCED_ACTION_KEY,
    MASK_KEY,
    MASK_METHOD,
    ActionCodec,
    flat_mask,
    forced_action,
)
from evopuffer.envs.spaces.agents import Codecs, MaskOrigin
from evopuffer.envs.spaces.structure import check_spaces
from evopuffer.errors import ConfigError


def find_codecs(
    config: EnvConfig,
    observation_space: Space[Any],
    action_space: Space[Any],
    info: Any,
    has_method: bool,
    state_size: int = 0,
) -> Codecs:
    """Return the env's observation and action codecs, which say where its mask is. `info` comes from a reset."""
    check_spaces(observation_space, action_space)
    found: dict[MaskOrigin, bool] = {
        "observation": isinstance(observation_space, spaces.Dict) and MASK_KEY in observation_space.spaces,
        "info": MASK_KEY in info,
        "method": has_method,
        "none": True,
    }
    if config.action_mask != "auto":
        origin = config.action_mask
    elif ActionCodec(action_space).head.choices:
        origin = next(origin for origin, is_present in found.items() if is_present)
    else:
        origin = "none"
    if not found[origin] and origin != "info":
        missing = f"{MASK_METHOD}() method" if origin == "method" else f"'{MASK_KEY}' in its observation"
        raise ConfigError(f"env.action_mask is '{origin}', but the env has no {missing}")
    layout, scale = config.image_layout, config.fixed_action_scale
    return Codecs(observation_space, action_space, config.action_bounds, origin, layout, state_size, scale)


def read_mask(
    codecs: Codecs, observation: Any, info: Mapping[str, Any], mask_method: Callable[[], Any]
) -> NDArray[np.bool_]:
    if codecs.mask_origin == "observation":
        return flat_mask(observation[MASK_KEY], codecs.actions.space)
    return flat_mask(mask_method() if codecs.mask_origin == "method" else info.get(MASK_KEY), codecs.actions.space)


class MaskReader:
    """Writes one batch's action masks into the buffers, and holds its forced actions until the next step."""

    def __init__(self, codecs: Codecs, detects_masks: bool, buffers: Buffers) -> None:
        self._codecs, self._buffers = codecs, buffers
        self._is_masked = codecs.mask_origin != "none"
        self._expects_no_mask = detects_masks and not self._is_masked and bool(codecs.head.choices)
        self.forced: dict[int, Any] = {}
        """This maps a row to the action that its next step must take."""

    def needs_reading(self, info: Any) -> bool:
        return self._is_masked or FORCED_ACTION_KEY in info or MASK_KEY in info

    def read(self, row: int, observation: Any, info: Mapping[str, Any], mask_method: Callable[[], Any]) -> None:
        if self._is_masked:
            self._buffers.masks[row, : self._codecs.mask_size] = read_mask(self._codecs, observation, info, mask_method)
        elif self._expects_no_mask and info.get(MASK_KEY) is not None:
            raise ValueError(
                f"info has an '{MASK_KEY}' that the first reset's lacked; set env.action_mask to info, or to none"
            )
        if (action := forced_action(info)) is not None:
            self.forced[row], self._buffers.kinds[row] = action, FORCED
