"""A block: several envs that can only be reset and stepped together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Info = Mapping[str, Any]
"""As a Gymnasium vector env gives it: an array for each key, and under `_key` which envs have one."""


@dataclass
class BlockStep:
    observations: Any
    info: Info
    rewards: NDArray[Any]
    terminated: Flags
    truncated: Flags
    final_observations: Mapping[int, Any]
    """By env, for those whose episode ended and whose last observation is known."""
    idle: Flags | None = None
    """The envs that will spend the next step on their reset."""
    raw: tuple[NDArray[Any], Flags] | None = None
    """Rewards and episode ends before the simulator's own preprocessing, if it has any."""
    final_info: Info | None = None
    """For the envs whose episode ended, if `info` already belongs to their next one."""


class Block(Protocol):
    size: int
    observation_space: Space[Any]
    action_space: Space[Any]
    time_limit: int | None
    has_mask_method: bool

    def set_parameter(self, name: str, value: Any) -> None:
        """On each of its envs."""

    def reset(self, seed: int) -> tuple[Any, Info]: ...

    def send(self, actions: Any) -> None:
        """Begin a step. A simulator with threads of its own works on it until `receive`."""

    def receive(self) -> BlockStep: ...

    def action_masks(self) -> Any:
        """Each env's, if `has_mask_method`."""

    def close(self) -> None: ...


def info_of(info: Info, index: int) -> dict[str, Any]:
    """One env's part."""
    own = {}
    for key, values in info.items():
        is_flags = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_flags and (f"_{key}" not in info or info[f"_{key}"][index]):
            own[key] = info_of(values, index) if isinstance(values, Mapping) else _entry(values, index)
    return own


def _entry(values: Any, index: int) -> Any:
    is_batch = values.ndim > 0 if isinstance(values, np.ndarray) else isinstance(values, list | tuple)
    return values[index] if is_batch else values
