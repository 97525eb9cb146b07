"""A file that defines a NativeEnv, as a source of batches and of single Gymnasium envs."""

import importlib.util
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from evopuffer import seeding
from evopuffer.errors import ConfigError
from evopuffer.sources.batch import Buffers, BufferShape, Rows
from evopuffer.sources.native import NativeEnv
from evopuffer.sources.native_batch import NativeBatch
from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec


class NativeSource:
    compiled = True

    def __init__(self, path: Path, kwargs: Mapping[str, Any]) -> None:
        self._path = path
        self._kwargs = dict(kwargs)
        env = self._build()
        self.observation_codec = ObservationCodec(env.observation_space)
        self.action_codec = ActionCodec(env.action_space)
        self.time_limit: int | None = env.max_episode_steps

    def open_batch(self, buffers: Buffers, rows: Rows) -> NativeBatch:
        return NativeBatch(self._build(), self.action_codec, buffers, rows)

    def make_env(self) -> gymnasium.Env[Any, Any]:
        return _SingleEnv(self)

    def _build(self) -> NativeEnv:
        env_class = _load_class(self._path)
        try:
            return env_class(**self._kwargs)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"cannot build env '{self._path.stem}': {error}") from error


class _SingleEnv(gymnasium.Env[Any, Any]):
    """A batch of one."""

    def __init__(self, source: NativeSource) -> None:
        self.observation_space = source.observation_codec.space
        self.action_space = source.action_codec.space
        shape = BufferShape(1, source.observation_codec.size, source.action_codec.head.action_size)
        self._buffers = Buffers(shape)
        self._buffers.active[0] = True
        self._batch = source.open_batch(self._buffers, np.arange(1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._buffers.seeds[:] = seeding.env_seeds(self.np_random, 1)
        self._batch.reset()
        return self._buffers.observations[0].copy(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        buffers = self._buffers
        self._batch.apply(np.asarray(action))
        terminated, truncated = bool(buffers.terminated[0]), bool(buffers.truncated[0])
        seen = buffers.final_observations if terminated or truncated else buffers.observations
        return seen[0].copy(), float(buffers.rewards[0]), terminated, truncated, {}


@cache
def _load_class(path: Path) -> type[NativeEnv]:
    spec = importlib.util.spec_from_file_location(f"evopuffer_native_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    # Numba's cache finds a function's module by name.
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    (env_class,) = (cls for cls in NativeEnv.__subclasses__() if cls.__module__ == spec.name)
    return env_class
