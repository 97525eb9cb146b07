"""Gymnasium envs as a batch env."""

import importlib
import traceback
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from evopuffer.errors import ConfigError, EnvError, suggestion
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec


class GymSource:
    compiled = False

    def __init__(self, env_id: str, kwargs: Mapping[str, Any]) -> None:
        # The spec travels to the workers, so an env registered only in this process works there too.
        self._spec = _find_spec(env_id)
        self._kwargs = dict(kwargs)
        try:
            env = self.make_env()
        except (Exception, SystemExit) as error:
            cause = str(error).split(" was raised from the environment creator")[0]
            raise ConfigError(f"cannot build env '{env_id}': {type(error).__name__}: {cause}") from error
        with env:
            self.observation_codec = ObservationCodec(env.observation_space)
            self.action_codec = ActionCodec(env.action_space)
            self.time_limit = env.spec.max_episode_steps if env.spec else None

    def make_env(self) -> gymnasium.Env[Any, Any]:
        # The checker would repeat its warnings for every copy.
        return gymnasium.make(self._spec, **{"disable_env_checker": True, **self._kwargs})

    def open_batch(self, buffers: Buffers, rows: Rows) -> "GymBatch":
        return GymBatch(self, buffers, rows)


class GymBatch:
    """A plain loop over envs. Each is built at its first reset, so a row that is never used costs nothing."""

    def __init__(self, source: GymSource, buffers: Buffers, rows: Rows) -> None:
        self._source = source
        self._buffers = buffers
        self._rows = rows
        self._envs: dict[int, gymnasium.Env[Any, Any]] = {}

    def reset(self) -> None:
        buffers = self._buffers
        for row in self._rows[buffers.active[self._rows]].tolist():
            buffers.busy[row] = True
            try:
                if row not in self._envs:
                    self._envs[row] = self._source.make_env()
                observation, _ = self._envs[row].reset(seed=int(buffers.seeds[row]))
                self._source.observation_codec.write(observation, buffers.observations[row])
            except (Exception, SystemExit) as error:
                raise _failure(row, "reset" if row in self._envs else "its constructor", error) from error
            buffers.busy[row] = False

    def step(self) -> None:
        buffers, write = self._buffers, self._source.observation_codec.write
        rows = self._rows[buffers.active[self._rows]]
        actions = self._source.action_codec.for_env(buffers.actions[rows])
        for row, action in zip(rows.tolist(), actions, strict=True):
            buffers.busy[row] = True
            env, call = self._envs[row], "step"
            try:
                observation, reward, terminated, truncated, _ = env.step(action)
                buffers.rewards[row] = reward if type(reward) is float else _scalar(reward)
                buffers.terminated[row] = terminated
                buffers.truncated[row] = truncated
                if terminated or truncated:
                    # Copied first: the reset may overwrite the array that the step returned.
                    write(observation, buffers.final_observations[row])
                    call = "reset"
                    observation, _ = env.reset()
                write(observation, buffers.observations[row])
            except (Exception, SystemExit) as error:
                raise _failure(row, call, error) from error
            buffers.busy[row] = False

    def close(self) -> None:
        while self._envs:
            self._envs.popitem()[1].close()


def _scalar(reward: Any) -> float:
    # Rewards computed from an action array often come as arrays of one element.
    return float(reward.item() if hasattr(reward, "item") else reward)


def _failure(row: int, call: str, error: BaseException) -> EnvError:
    return EnvError(f"env {row} failed in {call}:\n{''.join(traceback.format_exception(error)).rstrip()}")


def _find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(f"cannot import '{module}' for env '{env_id}': {error}") from error
    if name not in gymnasium.registry:
        versions = [known for known, spec in gymnasium.registry.items() if spec.name == name.split("-v")[0]]
        raise ConfigError(f"unknown env '{env_id}'.{suggestion(name, versions or gymnasium.registry)}")
    return gymnasium.registry[name]
