"""The API for writing a native env: a base class, and decorators that compile functions to update one env in place.

The functions have fixed C signatures and are called by address, because handing a jitted function to a
kernel would defeat Numba's cache. Their array arguments are plain pointers, with no bounds checks.
docs/speed.md is the guide.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces
from numba import types

from evopuffer.jit import c_function, routine

__all__ = ["NativeEnv", "Parameter", "mask_function", "reset_function", "routine", "step_function", "uniform"]

_DOUBLES = types.CPointer(types.float64)
_RANDOM = types.CPointer(types.uint64)
_FLOATS = types.CPointer(types.float32)


class Parameter(NamedTuple):
    """A number that `env.kwargs` or a curriculum can set. If both limits are whole numbers, so is every value."""

    name: str
    default: float
    low: float
    high: float


class NativeEnv:
    """Subclass this with compiled `reset` and `step`. evopuffer adds batching, seeding, a time limit and resets."""

    observation_space: spaces.Box
    action_space: Space[Any]
    state_size: int
    max_episode_steps: int
    reset: Any
    step: Any
    mask: Any = None
    agents: int = 1
    parameters: Sequence[Parameter] = ()
    """Before each reset, the parameters' values are written to the first entries of the state."""

    def __init__(self, max_episode_steps: int | None = None, **values: float) -> None:
        if max_episode_steps is not None:
            self.max_episode_steps = max_episode_steps
        known = [parameter.name for parameter in self.parameters]
        for name in values.keys() - known:
            raise TypeError(f"unknown argument '{name}'; it takes {', '.join(['max_episode_steps', *known])}")
        self.parameters = [param._replace(default=values.get(param.name, param.default)) for param in self.parameters]


def reset_function(function: Callable[[Any, Any, Any], None]) -> Any:
    """Compile `reset(state, random, observation)`."""
    return c_function(types.void(_DOUBLES, _RANDOM, _FLOATS), function)


def step_function(function: Callable[[Any, Any, Any, Any, Any], bool]) -> Any:
    """Compile `step(state, random, action, observation, reward)`, which returns whether it terminated."""
    return c_function(types.uint8(_DOUBLES, _RANDOM, _FLOATS, _FLOATS, _DOUBLES), function)


def mask_function(function: Callable[[Any, Any], None]) -> Any:
    """Compile `mask(state, legal)`, which sets every entry of `legal` to 1 or 0."""
    return c_function(types.void(_DOUBLES, types.CPointer(types.uint8)), function)


@routine
def uniform(random: Any, low: float, high: float) -> float:
    """Return the next draw from an env copy's own generator (SplitMix64: Steele, Lea and Flood, 2014)."""
    random[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = random[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return low + (high - low) * ((bits >> np.uint64(11)) / 2.0**53)
