"""Adapts a PufferEnv or a PufferLib vectorizer to the ExternalVecEnv protocol, without importing PufferLib.

PufferLib's `infos` is a list of reports, such as averages over recent episodes, that belong to no single agent.
"""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.adapters.external_protocol import (
    ExternalStep,
    ExternalVecEnv,
    Info,
    check_synchronous,
    checked_parts,
    step_parts,
)
from evopuffer.envs.adapters.gymnasium_vector import sub_env_warnings
from evopuffer.envs.adapters.stages import set_parameter
from evopuffer.envs.buffers import Flags, reported_value
from evopuffer.envs.spaces.structure import batch_of, leaves
from evopuffer.text import counted, escape_controls

_PREVIEW_STEPS = 1000
_PREVIEW_SECONDS = 0.5


class PufferVecEnv(ExternalVecEnv):
    """Presents a PufferLib env as an ExternalVecEnv, in which each agent counts as one env.

    A native PufferEnv resets an agent within the step that ends its episode, and overwrites its last observation.
    A vectorizer of emulated envs shows the last observation, and spends the next step on the reset.
    """

    time_limit: int | None = None

    def __init__(self, env: Any) -> None:
        self._env = env
        self.size = int(env.num_agents)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self._is_emulated = bool(getattr(env, "emulated", False))
        self.idle: Flags = np.zeros(self.size, bool)
        """This flags the agents whose next step is not a real one, because they are absent or resetting."""

    def validate(self) -> Iterator[str]:
        """Refuse what cannot be trained on, and yield a warning for what would give misleading results."""
        check_synchronous(getattr(self._env, "agents_per_batch", self.size), self.size)
        if (inner := getattr(getattr(self._env, "driver_env", None), "env", None)) is None or not self._is_emulated:
            return
        yield from sub_env_warnings(str(inner))
        space = getattr(self._env.driver_env, "env_single_observation_space", inner.observation_space)
        if len({leaf.dtype for _, leaf in leaves(space)}) > 1:
            yield (
                "PufferLib packs an observation of several dtypes into raw bytes, from which a network learns poorly; "
                "give evopuffer the env itself, without the vectorizer"
            )

    def set_parameter(self, name: str, value: Any) -> None:
        set_parameter([self._env], name, value)

    def reset(self, seed: int) -> tuple[Any, Info]:
        observations, _ = checked_parts(self._env.reset(seed=seed), "reset")
        self.idle = self._absent()
        return observations, {}

    def send(self, actions: Any) -> None:
        # PufferLib's integer actions are int32, and its emulation reads their bytes as such.
        is_int64 = isinstance(actions, np.ndarray) and actions.dtype == np.int64
        self._outcome = self._env.step(actions.astype(np.int32) if is_int64 else actions)

    def receive(self) -> ExternalStep:
        observations, rewards, terminated, truncated, infos = step_parts(self._outcome, self.size)
        acted, absent = ~self.idle, self._absent()
        truncated &= acted
        # An agent that is absent without a done flag has left, as when a PettingZoo env drops it.
        terminated = acted & (terminated | (absent & ~truncated))
        ended = terminated | truncated
        self.idle = absent | ended if self._is_emulated else absent
        with_final = np.flatnonzero(ended & ~absent).tolist() if self._is_emulated else []
        finals = {index: observations[index].copy() for index in with_final}
        reports = infos if isinstance(infos, list | tuple) else [infos]
        return ExternalStep(
            observations, {}, np.where(acted, rewards, 0), terminated, truncated, finals, self.idle, reports=reports
        )

    def close(self) -> None:
        try:
            # PufferEnv's default `close` raises, and envs with nothing to free do not override it.
            with suppress(AttributeError, NotImplementedError):
                self._env.close()
        finally:
            # Multiprocessing only sends SIGTERM. Its forked workers inherit evopuffer's handler, and so survive it.
            for process in self._env.processes if type(self._env).__name__ == "Multiprocessing" else ():
                process.kill()
                process.join()

    def _absent(self) -> Flags:
        """PufferLib's `masks` is true for the agents that are present. Multiprocessing calls it `batch_mask`."""
        present: Any = getattr(self._env, "batch_mask", getattr(self._env, "masks", None))
        return np.logical_not(present) if np.shape(present) == (self.size,) else np.zeros(self.size, bool)


class Reports:
    """Tracks one instance's reports since its reset. Each report counts as the `info` of every agent in it."""

    def __init__(self, keys: Sequence[str], agents: int, waits_for_first: bool) -> None:
        """If `waits_for_first` is true, no episode is scored until the first report has arrived."""
        self._keys, self._is_waiting = keys, waits_for_first
        self._latest = np.full(len(keys), np.nan)
        self._has_value = np.zeros((agents, len(keys)), bool)

    def record(self, reports: Sequence[Any], acted: Flags, ended: Flags) -> tuple[NDArray[np.float64], Flags]:
        """Return each agent's value for each key in this step, or NaN, and whose episodes are now to be scored."""
        values = np.full(self._has_value.shape, np.nan)
        entries = [entry for report in reports if (entry := dict(_flatten(report)))]
        for column, key in enumerate(self._keys):
            if numbers := [reported_value(entry, key) for entry in entries if entry.get(key) is not None]:
                values[:, column] = self._latest[column] = np.mean(numbers)
                self._has_value[acted, column] = True
        self._is_waiting = self._is_waiting and not entries
        if self._is_waiting:
            return values, np.zeros_like(ended)
        # Many envs report only occasionally, so an episode that falls between two reports gets the earlier one.
        values = np.where(ended[:, None] & ~self._has_value, self._latest, values)
        self._has_value[ended] = False
        return values, ended


class Preview(NamedTuple):
    """Holds the keys that an instance reported over some random steps, in which it ended no episode."""

    keys: list[str]
    steps: int

    def warning(self, info_key: str | None) -> str | None:
        if not self.keys or info_key in self.keys:
            return None
        keys = escape_controls(", ".join(self.keys))
        if info_key:
            wanted = escape_controls(info_key)
            return f"fitness.info_key is '{wanted}', but the reports in the env's infos have the keys {keys}"
        return (
            f"the env ended no episode in {counted(self.steps, 'step')}, and the reports in its infos have the keys "
            f"{keys}. To select on one of them and not on the return, set fitness.info_key to it, and "
            "fitness.max_episode_steps to the length of an evaluation."
        )


def preview_reports(instance: ExternalVecEnv) -> Preview | None:
    """Briefly step a newly reset instance at random, and return what it reported, or None if an episode ended."""
    space = copy.deepcopy(instance.action_space)
    deadline = time.monotonic() + _PREVIEW_SECONDS
    space.seed(0)
    keys: set[str] = set()
    steps = 0
    while steps < _PREVIEW_STEPS and time.monotonic() < deadline:
        instance.send(batch_of(space, [space.sample()] * instance.size))
        step = instance.receive()
        steps += 1
        if (step.terminated | step.truncated).any():
            return None
        keys.update(key for report in step.reports or () for key, value in _flatten(report) if isinstance(value, Real))
    return Preview(sorted(keys), steps)


def is_puffer_env(env: Any) -> bool:
    has_attributes = all(
        hasattr(env, name) for name in ("single_observation_space", "single_action_space", "num_agents")
    )
    # A subclass of GymnasiumPufferEnv has these attributes too, but it is a single env.
    return has_attributes and not hasattr(env, "is_obs_emulated")


def is_emulation(env: Any) -> bool:
    """Return whether this is a GymnasiumPufferEnv or a PettingZooPufferEnv, which only repacks the env inside it."""
    return type(env).__module__ == "pufferlib.emulation" and hasattr(env, "is_obs_emulated")


def _flatten(report: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield a report's keys and values, with nested keys joined by a slash as in PufferLib's own logs."""
    for key, value in report.items() if isinstance(report, Mapping) else ():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
