"""The latest actions as a part of the observation."""

import copy
from collections import deque
from typing import Any, SupportsFloat

import gymnasium
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import create_zero_array

from evopuffer.spaces.leaves import batch_of

_KEY = "last_actions"


class LastActions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Oldest first. Before an episode's first action they are zeros, or the nearest that the space contains."""

    def __init__(self, env: gymnasium.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._count = count
        self._actions: deque[Any] = deque(maxlen=count)
        inner = env.observation_space
        self._is_dict = isinstance(inner, spaces.Dict)
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        if _KEY in parts:
            raise ValueError(f"the observation already has the key '{_KEY}'")
        self.observation_space = spaces.Dict(parts | {_KEY: batch_space(env.action_space, count)})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._actions.extend([create_zero_array(self.action_space)] * self._count)
        return self._joined(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._actions.append(copy.deepcopy(action))
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._joined(observation), reward, terminated, truncated, info

    def _joined(self, observation: Any) -> dict[str, Any]:
        actions = batch_of(self.action_space, self._actions)
        return {**(observation if self._is_dict else {"observation": observation}), _KEY: actions}
