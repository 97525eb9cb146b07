"""A NativeEnv as a source of batches and of single Gymnasium envs."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from evopuffer import seeding
from evopuffer.config.curriculum import Stage
from evopuffer.config.schema import EnvConfig
from evopuffer.errors import ConfigError, StageError
from evopuffer.native import NativeEnv
from evopuffer.sources.batch import Buffers, BufferShape, Lesson, Rows
from evopuffer.sources.makers import Maker
from evopuffer.sources.native_batch import NativeBatch
from evopuffer.sources.native_stages import ranges_of
from evopuffer.sources.stages.setting import StageSetter
from evopuffer.spaces.codecs import Codecs, MaskOrigin
from evopuffer.spaces.leaves import children
from evopuffer.spaces.masks import MASK_KEY

_ARGUMENTS = {"reset": 3, "step": 5, "mask": 2}
_NO_OPTIONS = "a native env takes no reset options; give it parameters"


class NativeSource:
    compiled = True
    has_info = False

    def __init__(self, config: EnvConfig, make: Maker, sample: NativeEnv) -> None:
        if problem := _problem(sample):
            raise ConfigError(f"cannot build env '{config.id}': {problem}")
        ranges_of(sample, {})
        self._make = make
        self.block = sample.agents
        self.time_limit: int | None = sample.max_episode_steps
        # As a single env gives it.
        origin: MaskOrigin = "info" if sample.mask and config.action_mask != "none" else "none"
        # It writes floats, so it has no images.
        self.codecs = Codecs(sample.observation_space, sample.action_space, config.action_bounds, origin, "flat")

    def open_batch(self, buffers: Buffers, rows: Rows, lessons: Sequence[Lesson] = ()) -> NativeBatch:
        stages = []
        for stage, source in lessons or [Lesson(Stage(), self)]:
            assert isinstance(source, NativeSource)
            stages.append((source._make(0), stage.parameters))
        return NativeBatch(stages, self.codecs, buffers, rows)

    def make_env(self, index: int = 0, stage: Stage | None = None) -> gymnasium.Env[Any, Any]:
        if self.block > 1:
            raise ConfigError("a native env with several agents has no form as a single Gymnasium env")
        env = _SingleEnv(self, self._make(0))
        return StageSetter(env, stage) if stage else env

    def check_stage(self, stage: Stage, reviews: bool) -> None:
        if stage.options:
            raise StageError(_NO_OPTIONS)
        ranges_of(self._make(0), stage.parameters)


def _problem(env: NativeEnv) -> str | None:
    """The compiled code checks nothing, so whatever would send it out of bounds is refused here."""
    for name in ("state_size", "max_episode_steps", "agents"):
        value = getattr(env, name, None)
        if type(value) is not int or not 1 <= value < 2**63:
            return f"{name} should be a whole number above 0, not {value!r}"
    if len(env.parameters) > env.state_size:
        return "state_size should count the parameters, which are the first entries of the state"
    for name, count in _ARGUMENTS.items():
        function = getattr(env, name, None)
        is_compiled = hasattr(function, "address") and len(function.ctypes.argtypes) == count  # type: ignore[union-attr]
        if not is_compiled and not (name == "mask" and function is None):
            return f"{name} should be a function decorated with @{name}_function"
    if not isinstance(getattr(env, "observation_space", None), spaces.Box):
        return "observation_space should be a Box"
    if not isinstance(getattr(env, "action_space", None), gymnasium.Space) or children(env.action_space) is not None:
        return "action_space should be a Box, Discrete, MultiDiscrete or MultiBinary"
    return "a Box of actions cannot have a mask" if env.mask and isinstance(env.action_space, spaces.Box) else None


class _SingleEnv(gymnasium.Env[Any, Any]):
    """A batch of one. The env's parameters are its attributes, and are read at each reset."""

    def __init__(self, source: NativeSource, env: NativeEnv) -> None:
        self._env = env
        for parameter in env.parameters:
            setattr(self, parameter.name, parameter.default)
        self.observation_space = source.codecs.observations.space
        self.action_space = source.codecs.actions.space
        self._buffers = Buffers(BufferShape.of(source.codecs, 1))
        self._buffers.active[0] = True
        self._batch = source.open_batch(self._buffers, np.arange(1))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options:
            raise StageError(_NO_OPTIONS)
        super().reset(seed=seed)
        values = {each.name: getattr(self, each.name) for each in self._env.parameters}
        self._batch.ranges[0] = ranges_of(self._env, values)
        self._buffers.seeds[:] = seeding.env_seeds(self.np_random, 1)
        self._batch.reset()
        return self._shaped(self._buffers.observations), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        buffers = self._buffers
        self._batch.apply(np.asarray(action).reshape(1, self._buffers.shape.action_size))
        terminated, truncated = bool(buffers.terminated[0]), bool(buffers.truncated[0])
        seen = buffers.final_observations if terminated or truncated else buffers.observations
        return self._shaped(seen), float(buffers.rewards[0]), terminated, truncated, self._info()

    def _shaped(self, rows: Any) -> Any:
        return rows[0].reshape(self.observation_space.shape).astype(self.observation_space.dtype)

    def _info(self) -> dict[str, Any]:
        return {MASK_KEY: self._buffers.masks[0].astype(np.int8)} if self._buffers.shape.mask_size else {}
