"""Adapts an envpool pool to the ExternalVecEnv protocol."""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.arguments import fresh_copy
from evopuffer.config.sections import EnvConfig
from evopuffer.envs.adapters.external_protocol import ExternalStep, ExternalVecEnv, Info
from evopuffer.envs.importing import load_installed, underscored
from evopuffer.envs.spaces.structure import index_batch, leaves, pick
from evopuffer.envs.wrappers.catalogue import MOST_REPEATS
from evopuffer.errors import ConfigError, StageError, suggestion
from evopuffer.machine import usable_cores

# envpool gives this as max_episode_steps when there is no time limit.
_NO_LIMIT = 2**31 - 1
_RESERVED_OPTIONS = ("num_envs", "batch_size", "seed", "env_seed")


def check_envpool_settings(config: EnvConfig) -> None:
    known = load_installed("envpool").list_all_envs()
    if config.id not in known:
        raise ConfigError(f"envpool has no env '{config.id}'.{suggestion(config.id, known)}")
    options = _as_options(config.kwargs)
    if taken := [key for key in _RESERVED_OPTIONS if key in options]:
        raise ConfigError(f"env.kwargs.{taken[0]} is set by evopuffer, from env.num_envs and train.seed")
    if config.wrappers and (hiding := [key for key in ("reward_clip", "episodic_life") if options.get(key)]):
        raise ConfigError(f"under env.wrappers, envpool's {hiding[0]} would hide the raw return; use one or the other")


def lone_action_repeat(config: EnvConfig) -> int | None:
    """Return how often each action is taken, if a valid `action_repeat` is the only wrapper."""
    match config.wrappers:
        case [{"action_repeat": int(times)}] if 1 < times <= MOST_REPEATS:
            return times
    return None


class EnvpoolVecEnv(ExternalVecEnv):
    """A pool takes its seed only when it is built, so every seeded reset builds a new one."""

    def __init__(self, task: str, kwargs: Mapping[str, Any], size: int, repeats: int = 1) -> None:
        self._task, self.size, self.repeats = task, size, repeats
        self._kwargs = {"num_threads": min(size, len(usable_cores())), **_as_options(kwargs)}
        self._pool: Any = None
        with warnings.catch_warnings():
            # envpool gives float64 bounds to float32 spaces, and Gymnasium warns about each one.
            warnings.filterwarnings("ignore", ".*precision lowered")
            spec = load_installed("envpool").make_spec(task, **_without_rendering(fresh_copy(self._kwargs)))
            self.observation_space, self.action_space = spec.gymnasium_observation_space, spec.gymnasium_action_space
        limit = spec.config.max_episode_steps
        self.time_limit = math.ceil(limit / repeats) if limit < _NO_LIMIT else None

    def set_parameter(self, name: str, value: Any) -> None:
        raise StageError(f"envpool takes '{name}' only as it builds an env; set curriculum.via to kwargs")

    def reset(self, seed: int) -> tuple[Any, Info]:
        self.close()
        seed %= _NO_LIMIT - self.size
        kwargs = fresh_copy(self._kwargs)
        self._pool = load_installed("envpool").make_gymnasium(self._task, num_envs=self.size, seed=seed, **kwargs)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            return self._pool.reset()

    def send(self, actions: Any) -> None:
        self._pool.send(actions)
        self._actions = actions

    def receive(self) -> ExternalStep:
        observations, rewards, terminated, truncated, info = self._pool.recv()
        for _ in range(self.repeats - 1):
            if len(going := np.flatnonzero(~(terminated | truncated))):
                later, more, terminated[going], truncated[going], later_info = self._step_some(going)
                rewards[going] += more
                self._overwrite(going, observations, later, info, later_info)
        step = ExternalStep(observations, info, rewards, terminated, truncated, {})
        if "reward" in info and "terminated" in info and self.repeats == 1:
            # Atari envs report the reward and termination from before `reward_clip` and `episodic_life` here.
            step.raw = info["reward"], (info["terminated"] != 0) | truncated
        if len(ended := np.flatnonzero(terminated | truncated)):
            step.final_observations = {i: copy.deepcopy(index_batch(observations, i)) for i in ended.tolist()}
            # An ended env spends its next step on the reset, so that step is taken now. The pool's `reset` is not
            # used, because it would restart an Atari game after a lost life.
            restarted, *_, reset_info = self._step_some(ended)
            step.final_info = {key: copy.copy(values) for key, values in info.items()}
            self._overwrite(ended, observations, restarted, info, reset_info)
        return step

    def _step_some(self, envs: NDArray[np.intp]) -> Any:
        return self._pool.step(index_batch(self._actions, envs), envs)

    def _overwrite(self, envs: NDArray[np.intp], observations: Any, later: Any, info: Info, later_info: Info) -> None:
        for path, _ in leaves(self.observation_space):
            pick(observations, path, "observation")[envs] = pick(later, path, "observation")
        for key, values in info.items():
            if isinstance(values, np.ndarray) and key not in ("reward", "terminated"):
                values[envs] = later_info[key]

    def render(self) -> Any:
        frames = self._pool.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None


def _as_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Turn hyphens in the keys into underscores, since no envpool option has a hyphen in its name."""
    return {underscored(key): value for key, value in kwargs.items()}


def _without_rendering(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if not key.startswith("render_")}
