"""What a native env is written with: a base class and two compiled functions for one env copy.

The functions have fixed C signatures and are called by address, because handing a jitted function to a
kernel would defeat Numba's cache. Their array arguments are plain pointers, with no bounds checks.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from numba import types

from evopuffer.jit import c_function, routine

__all__ = ["NativeEnv", "reset_function", "routine", "step_function", "uniform"]

_STATE = types.CPointer(types.float64)
_RANDOM = types.CPointer(types.uint64)
_FLOATS = types.CPointer(types.float32)

RESET_SIGNATURE = types.void(_STATE, _RANDOM, _FLOATS)
STEP_SIGNATURE = types.uint8(_STATE, _RANDOM, _FLOATS, _FLOATS, types.CPointer(types.float64))


class NativeEnv:
    """Batching, seeding, the time limit and resets are added around `reset` and `step`."""

    observation_space: Space[Any]
    action_space: Space[Any]
    state_size: int
    max_episode_steps: int
    reset: Any
    step: Any

    def __init__(self, max_episode_steps: int | None = None) -> None:
        if max_episode_steps is None:
            return
        if type(max_episode_steps) is not int or not 1 <= max_episode_steps < 2**63:
            raise ValueError(f"max_episode_steps should be a whole number above 0, not {max_episode_steps!r}")
        self.max_episode_steps = max_episode_steps


def reset_function(function: Callable[[Any, Any, Any], None]) -> Any:
    """Compile `reset(state, random, observation)`."""
    return c_function(RESET_SIGNATURE, function)


def step_function(function: Callable[[Any, Any, Any, Any, Any], bool]) -> Any:
    """Compile `step(state, random, action, observation, reward)`, which returns whether it terminated."""
    return c_function(STEP_SIGNATURE, function)


@routine
def uniform(random: Any, low: float, high: float) -> float:
    """The next draw of an env copy's own generator (SplitMix64: Steele, Lea and Flood, 2014)."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = random[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return low + (high - low) * ((bits >> np.uint64(11)) / 2.0**53)
