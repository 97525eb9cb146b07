"""A shop that orders one product each evening, and its reorder rule. docs/first_run.md trains on it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

DAYS = 56
CASE = 6
MOST_CASES = 10
WEEKDAY_DEMAND = (0.4, 0.4, 0.5, 0.7, 1.6, 2.4, 1.0)
"""Each weekday's demand, as a multiple of the mean."""
DELIVERY_COST, HOLDING_COST, LOST_SALE_COST = 12.0, 0.5, 5.0

Observation = dict[str, Any]


class Inventory(gymnasium.Env[Observation, Any]):
    """An action orders that many cases, which go on sale two days later. The reward is minus the day's cost."""

    def __init__(self, demand: float = 10.0) -> None:
        self.demand = demand
        self.action_space = spaces.Discrete(MOST_CASES + 1)
        self.observation_space = spaces.Dict(
            stock=spaces.Box(0, np.inf, (1,)),
            on_order=spaces.Box(0, CASE * MOST_CASES, (1,)),
            weekday=spaces.Discrete(7),
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock, self.on_order, self.day = 20, 0, 0
        self.cost, self.wanted, self.sold = 0.0, 0, 0
        return self._observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        wanted = int(self.np_random.poisson(self.demand * WEEKDAY_DEMAND[self.day % 7]))
        sold = min(wanted, self.stock)
        cost = DELIVERY_COST * (action > 0) + HOLDING_COST * (self.stock - sold) + LOST_SALE_COST * (wanted - sold)
        self.stock, self.on_order, self.day = self.stock - sold + self.on_order, CASE * int(action), self.day + 1
        self.cost, self.wanted, self.sold = self.cost + cost, self.wanted + wanted, self.sold + sold
        info = {"cost": self.cost, "fill_rate": self.sold / self.wanted if self.wanted else 1.0}
        # The shop stays open after the last day, so the episode is truncated and not terminated.
        return self._observation(), -float(cost), False, self.day == DAYS, info

    def _observation(self) -> Observation:
        stock, on_order = (np.array([units], np.float32) for units in (self.stock, self.on_order))
        return {"stock": stock, "on_order": on_order, "weekday": self.day % 7}


def reorder_rule(observation: Observation, reorder_point: int = 42, level: int = 62) -> int:
    """Order up to `level` once stock and orders fall to `reorder_point`. A grid search chose the two numbers."""
    position = float(observation["stock"][0] + observation["on_order"][0])
    return min(round((level - position) / CASE), MOST_CASES) if position <= reorder_point else 0
