"""Small tasks of credit assignment and exploration. The last two follow bsuite (Osband et al., 2020)."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Newsvendor(gymnasium.Env[Any, Any]):
    """Order twelve goods each day, given a forecast of their demand. A day costs its mean error, and nothing later."""

    observation_space = spaces.Box(0, 1, (12,))
    action_space = spaces.Box(0, 1, (12,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._day = 0
        return self._next_forecast(), {}

    def step(self, action: Any) -> Any:
        demand = self._forecast + 0.05 * self.np_random.standard_normal(12)
        self._day += 1
        return self._next_forecast(), -float(np.abs(action - demand).mean()), False, self._day == 100, {}

    def _next_forecast(self) -> Any:
        self._forecast = self.np_random.random(12, np.float32)
        return self._forecast


class SmallOrders(gymnasium.Env[Any, Any]):
    """Meet a known need from a valve whose range is thirty times too wide. What is too much costs twice its worth."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._day = 0
        return self._next_need(), {}

    def step(self, action: Any) -> Any:
        flow, need = 15 * (float(action[0]) + 1), float(self._need[0])
        self._day += 1
        return self._next_need(), (min(flow, need) - 2 * max(flow - need, 0)) / 10, False, self._day == 20, {}

    def _next_need(self) -> Any:
        self._need = self.np_random.random(1, np.float32)
        return self._need


class Umbrella(gymnasium.Env[Any, Any]):
    """The first action should match a forecast, and is paid at the end. The steps between show and pay only noise."""

    observation_space = spaces.Box(-1, 1, (6,))
    action_space = spaces.Discrete(2)

    def __init__(self, length: int = 60) -> None:
        self._length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._time, self._rains = 0, int(self.np_random.integers(2))
        return self._observation(2 * self._rains - 1), {}

    def step(self, action: Any) -> Any:
        if self._time == 0:
            self._is_right = action == self._rains
        self._time += 1
        ended = self._time == self._length
        return self._observation(0), float(ended and self._is_right), ended, False, {}

    def _observation(self, forecast: int) -> Any:
        return np.array([forecast, self._time / self._length, *self.np_random.choice([-1, 1], 4)], np.float32)


class DeepSea(gymnasium.Env[Any, Any]):
    """Each step goes down a row, and left or right. Right costs a little, and only going right every time pays."""

    action_space = spaces.Discrete(2)

    def __init__(self, size: int = 14) -> None:
        self._size = size
        self.observation_space = spaces.Discrete((size + 1) ** 2)
        self._rightward = np.random.default_rng(size).integers(2, size=(size, size))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._row = self._column = 0
        return 0, {}

    def step(self, action: Any) -> Any:
        goes_right = bool(action == self._rightward[self._row, self._column])
        self._row, self._column = self._row + 1, self._column + 1 if goes_right else max(self._column - 1, 0)
        reward = (self._column == self._size) - 0.01 * goes_right / self._size
        return self._row * (self._size + 1) + self._column, reward, self._row == self._size, False, {}
