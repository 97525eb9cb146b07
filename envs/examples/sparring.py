"""A toy bout with the kinds of spaces that a fighting game has: a frame, health bars, and a move and an attack.

The opponent stands still and strikes whoever is near. An attack lands only from near, and only if it is the one that
the opponent's shade shows it is open to.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SIDE, BODY, STRIDE, REACH = 128, 12, 8, 24
FULL_HEALTH, BLOW, ROUND_STEPS = 160, 20, 100
MOVES, ATTACKS = 9, 4
# Of the nine stick positions, clockwise from the left after neutral: which way each walks.
WALK = (0, -1, -1, 0, 1, 1, 1, 0, -1)


class Sparring(gymnasium.Env[Any, Any]):
    def __init__(self) -> None:
        health = spaces.Box(0, FULL_HEALTH, (1,), np.int32)
        frame = spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
        self.observation_space = spaces.Dict(frame=frame, own_health=health, opp_health=health)
        self.action_space = spaces.MultiDiscrete([MOVES, ATTACKS])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._own, self._opponent = self.np_random.integers(SIDE - BODY, size=2).tolist()
        self._own_health = self._opponent_health = FULL_HEALTH
        self._steps, self._opening = 0, int(self.np_random.integers(1, ATTACKS))
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        move, attack = action
        self._own = min(max(self._own + STRIDE * WALK[move], 0), SIDE - BODY)
        is_near = abs(self._own - self._opponent) <= REACH
        dealt = BLOW * int(is_near and attack == self._opening)
        taken = BLOW * int(is_near and self.np_random.random() < 0.2)
        self._own_health, self._opponent_health = self._own_health - taken, self._opponent_health - dealt
        self._steps, self._opening = self._steps + 1, int(self.np_random.integers(1, ATTACKS))
        is_over = min(self._own_health, self._opponent_health) == 0
        return self._observe(), float(dealt - taken), is_over, self._steps == ROUND_STEPS, {}

    def _observe(self) -> dict[str, Any]:
        frame = np.zeros((SIDE, SIDE, 1), np.uint8)
        frame[40:100, self._opponent : self._opponent + BODY] = 80 * self._opening
        frame[70:120, self._own : self._own + BODY] = 255
        bars = {"own_health": self._own_health, "opp_health": self._opponent_health}
        return {"frame": frame, **{name: np.array([value], np.int32) for name, value in bars.items()}}
