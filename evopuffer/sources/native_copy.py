"""One copy of a native env, for its forms as an ordinary env."""

from typing import Any

import gymnasium
import numpy as np

from evopuffer import seeding
from evopuffer.native import NativeEnv
from evopuffer.sources.batch import Buffers, BufferShape
from evopuffer.sources.native_batch import NativeBatch
from evopuffer.sources.native_stages import ranges_of
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.masks import MASK_KEY
from evopuffer.spaces.roster import Roster


class NativeCopy:
    """A batch of one. What goes in and out is a list with an entry for each agent."""

    def __init__(self, env: NativeEnv, codecs: Codecs) -> None:
        self.env = env
        self._buffers = Buffers(BufferShape.of(Roster.alone(codecs), env.agents))
        self._buffers.active[:] = self._buffers.raw_ended[:] = True
        self._batch = NativeBatch([(env, {})], codecs, self._buffers, np.arange(env.agents), resets=False)

    def lend_parameters(self, holder: object) -> None:
        for parameter in self.env.parameters:
            setattr(holder, parameter.name, type(parameter.low + parameter.high)(parameter.default))

    def reset(self, rng: np.random.Generator, holder: object) -> list[Any]:
        """The parameters' values are `holder`'s attributes."""
        self._batch.ranges[0] = ranges_of(
            self.env, {each.name: getattr(holder, each.name) for each in self.env.parameters}
        )
        self._buffers.seeds[:] = seeding.env_seeds(rng, 1)
        self._batch.reset()
        self._buffers.raw_ended[:] = False
        return self._observations()

    def step(self, actions: list[Any]) -> tuple[list[Any], list[float], list[bool], list[bool]]:
        buffers = self._buffers
        if buffers.raw_ended[0]:
            # Compiled code checks nothing, and need not expect a step after the end.
            raise gymnasium.error.ResetNeeded("a native env needs a reset before its first step, and after its last")
        self._batch.apply(np.asarray(actions).reshape(self.env.agents, buffers.shape.action_size))
        return self._observations(), buffers.rewards.tolist(), buffers.terminated.tolist(), buffers.truncated.tolist()

    def infos(self) -> list[dict[str, Any]]:
        return [{MASK_KEY: mask.astype(np.int8)} if len(mask) else {} for mask in self._buffers.masks]

    def state(self) -> Any:
        return self._batch.state[0].copy()

    def _observations(self) -> list[Any]:
        space = self.env.observation_space
        return [row.reshape(space.shape).astype(space.dtype) for row in self._buffers.observations]


class NativeGymEnv(gymnasium.Env[Any, Any]):
    """The env's parameters are its attributes, and are read at each reset."""

    def __init__(self, copy: NativeCopy) -> None:
        self._copy = copy
        self.observation_space, self.action_space = copy.env.observation_space, copy.env.action_space
        copy.lend_parameters(self)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._copy.reset(self.np_random, self)[0], self._copy.infos()[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        (observation,), (reward,), (terminated,), (truncated,) = self._copy.step([action])
        return observation, reward, terminated, truncated, self._copy.infos()[0]
