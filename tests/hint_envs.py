"""Hand-written envs with no TimeLimit wrapper, whose numbers and pace can be set."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Hint(gymnasium.Env):
    """The first feature hints at the rewarded action. Random play earns half of `length`, and the best policy all.

    The other two features never change. A `length` of 0 never ends an episode.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=10, scale=1.0, offset=0.0, constant=0.0, reward=1.0, bonus=0.0, sleep=0.0):
        self.length, self.scale, self.offset, self.constant = length, scale, offset, constant
        self.reward, self.bonus, self.sleep = reward, bonus, sleep

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        if self.sleep:
            time.sleep(self.sleep)
        is_right, self.time = action == self.answer, self.time + 1
        info = {"is_success": is_right} if self.time == self.length else {}
        return self.observe(), self.bonus + self.reward * is_right, self.time == self.length, False, info

    def observe(self):
        self.answer = int(self.np_random.integers(2))
        return np.array([self.offset + self.scale * (self.answer - 0.5), self.constant, self.constant], np.float32)


class Lottery(Hint):
    """Its rewards have nothing to do with the actions."""

    def step(self, action):
        return super().step(int(self.np_random.integers(2)))


class Moving(Hint):
    def __init__(self, folder):
        super().__init__()
        os.chdir(folder)


class Reading(Hint):
    def __init__(self):
        super().__init__(reward=float(Path("reward.txt").read_text()))
