"""The protocol for external vector envs: third-party objects whose envs can only be reset and stepped together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from evopuffer.envs.buffers import Flags
from evopuffer.envs.failures import described
from evopuffer.errors import ConfigError

Info = Mapping[str, Any]
"""Info has Gymnasium's vector layout: an array for each key, and under `_key` flags for the envs that set it."""

_PARTS = {
    "reset": ("observations", "infos"),
    "step": ("observations", "rewards", "terminations", "truncations", "infos"),
}


@dataclass
class ExternalStep:
    observations: Any
    info: Info
    rewards: NDArray[Any]
    terminated: Flags
    truncated: Flags
    final_observations: Mapping[int, Any]
    """This maps an env's index to its last observation, if its episode ended and that observation is known."""
    idle: Flags | None = None
    """This flags the envs that will spend the next step on their reset, or whose agents are absent in it."""
    raw: tuple[NDArray[Any], Flags] | None = None
    """These are the rewards and episode ends from before the simulator's own preprocessing, if it has any."""
    final_info: Info | None = None
    """This is the info of the envs whose episode ended, if `info` already belongs to their next episode."""
    reports: Sequence[Any] | None = None
    """An instance gives these in place of `info` if its entries belong to no single env, as in PufferLib."""

    def info_for(self, has_ended: bool) -> Info:
        """Return the info that describes this step for an env, depending on whether its episode ended in it."""
        return self.final_info if has_ended and self.final_info is not None else self.info


class ExternalVecEnv(Protocol):
    size: int
    observation_space: Space[Any]
    action_space: Space[Any]
    time_limit: int | None
    action_masks: Callable[[], Any] | None = None
    """This returns every env's action mask, if the envs have a method for it."""

    def set_parameter(self, name: str, value: Any) -> None:
        """Set a curriculum parameter on every env of the instance."""

    def reset(self, seed: int) -> tuple[Any, Info]: ...

    def send(self, actions: Any) -> None:
        """Begin a step. A simulator with threads of its own works on it until `receive`."""

    def receive(self) -> ExternalStep: ...

    def close(self) -> None: ...


def check_synchronous(stepped: int, held: int) -> None:
    if stepped != held:
        raise ConfigError(
            f"this vector env is asynchronous: a step gives only {stepped} of its {held} envs, and evopuffer needs all "
            "of them. Leave batch_size out, or set it to num_envs."
        )


def checked_parts(outcome: Any, call: str) -> tuple[Any, ...]:
    """Check that a reset or a step returned the right number of values, whatever they hold."""
    if not isinstance(outcome, tuple | list) or len(outcome) != len(_PARTS[call]):
        raise ValueError(f"{call} should return ({', '.join(_PARTS[call])}), but it returned {described(outcome)}")
    return tuple(outcome)


def step_parts(outcome: Any, size: int) -> tuple[Any, NDArray[Any], Flags, Flags, Any]:
    """Check what a step of `size` envs returned. The rewards and flags are copies."""
    observations, *per_env, infos = checked_parts(outcome, "step")
    arrays = [np.asarray(values) for values in per_env]
    for name, values, array in zip(("rewards", "terminations", "truncations"), per_env, arrays, strict=True):
        if array.shape != (size,) or array.dtype.kind not in "biufO":
            raise ValueError(f"step should return {name} as {size} values, one for each env, not {described(values)}")
    rewards, terminated, truncated = arrays
    return observations, rewards.astype(np.float64), terminated.astype(bool), truncated.astype(bool), infos


def info_of(info: Info, index: int) -> dict[str, Any]:
    """Return one env's entries of a vector env's info."""
    env_info = {}
    for key, values in info.items():
        is_presence_flags = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if not is_presence_flags and (f"_{key}" not in info or info[f"_{key}"][index]):
            env_info[key] = info_of(values, index) if isinstance(values, Mapping) else _entry(values, index)
    return env_info


def _entry(values: Any, index: int) -> Any:
    is_batch = values.ndim > 0 if isinstance(values, np.ndarray) else isinstance(values, list | tuple)
    return values[index] if is_batch else values
