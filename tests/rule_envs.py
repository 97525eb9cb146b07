"""An env that fails on request, and rules for it. A worker can import this without loading PyTorch."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def fail(how):
    if how == "raise":
        raise ValueError("boom")
    if how == "die":
        os._exit(3)
    if how == "hang":
        time.sleep(1000)


class Side(gymnasium.Env):
    """Name the side for ten steps. A copy fails at its step `at`, which start-up's checks do not reach."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, how=None, at=450, once=None, render_mode=None):
        self.how, self.at, self.once, self.render_mode, self.total = how, at, once, render_mode, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe()

    def observe(self):
        self.side = int(self.np_random.integers(2))
        return np.float32([self.side]), {"side": self.side}

    def step(self, action):
        self.steps, self.total, reward = self.steps + 1, self.total + 1, float(action == self.side)
        observation, info = self.observe()
        if self.how == "print":
            os.write(1, b"a step\n")
        if self.total == self.at and not (self.once and Path(self.once).exists()):
            if self.once:
                Path(self.once).touch()
            fail(self.how)
            observation *= np.nan if self.how == "nan" else 1
        return observation, reward, self.steps == 10, False, info

    def render(self):
        return np.full((8, 8, 3), 20 * self.steps, np.uint8)


class Lives(gymnasium.Wrapper):
    """Ends an episode after every five steps, as a wrapper does at a lost life. A new life is seen as -1."""

    is_over = True

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed) if self.is_over or seed is not None else (np.float32([-1]), {})

    def step(self, action):
        observation, reward, self.is_over, truncated, info = self.env.step(action)
        return observation, reward, self.unwrapped.steps % 5 == 0, truncated, info


def peeks(observation, info, env, rng):
    assert info["side"] == env.unwrapped.side == observation[0]
    assert isinstance(rng, np.random.Generator)
    return info["side"]


def raises(observation):
    fail("raise")


def dies(observation):
    fail("die")
