"""Envs whose return shows which stage an episode was played on."""

import os
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from evopuffer.native import NativeEnv, Parameter, reset_function, step_function

from probe_envs import Probe


class Ladder(Probe):
    """Five steps. The last one's reward is `pay + bonus + base + options["tip"]`, and it reports `won` above 50.

    It fails if a parameter changes in mid-episode. With a `log` folder, it notes each episode's return as it starts.
    """

    def __init__(self, base=0, log=None, features=1, length=5):
        self.pay, self._bonus, self.base, self.log, self.length = 1, 0, base, log, length
        self.bonus = 0.0
        self.observation_space = spaces.Box(0, 9, (features,))

    def set_bonus(self, bonus):
        self._bonus = bonus

    def set_features(self, features):
        self.observation_space = spaces.Box(0, 9, (features,))

    def set_picky(self, value):
        if value > 3:
            raise ValueError("too hard")

    def reset(self, *, seed=None, options=None):
        self.settings = self.pay, self._bonus
        self.due = self.pay + self._bonus + self.base + (options or {}).pop("tip", 0)
        if self.log:
            with Path(self.log, str(os.getpid())).open("a") as file:
                file.write(f"{self.due}\n")
        return super().reset(seed=seed)

    def observe(self):
        return np.zeros(self.observation_space.shape, np.float32)

    def step(self, action):
        assert self.settings == (self.pay, self._bonus)
        self.time += 1
        ended = self.time == self.length
        return self.observe(), float(self.due * ended), ended, False, {"won": self.due > 50} if ended else {}


class Silent(Ladder):
    def step(self, action):
        return *super().step(action)[:4], {}


def buried(**kwargs):
    env = gymnasium.wrappers.TimeLimit(Ladder(**kwargs), 50)
    return gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.wrappers.OrderEnforcing(env))


def vector(processes=False):
    return (AsyncVectorEnv if processes else SyncVectorEnv)([buried] * 2)


class Corridor(gymnasium.Env):
    """Its `length` doors each have four handles. Only an episode with every handle right is rewarded."""

    observation_space, action_space, length = spaces.Discrete(13), spaces.Discrete(4), 12

    def reset(self, *, seed=None, options=None):
        self.door, self.is_right = 0, True
        return 0, {}

    def step(self, action):
        self.is_right &= action == (self.door**2 + self.door // 3) % 4
        self.door += 1
        ended = self.door == self.length
        return self.door, float(ended and self.is_right), ended, False, {}


class Window(Probe):
    """One step, which succeeds whatever the action if `heat` is from 0.45 to 5 and `load` is at most 7."""

    heat, load = 1.0, 0

    def step(self, action):
        return self.observe(), float(0.45 <= self.heat <= 5 and self.load <= 7), True, False, {}


class Praise(gymnasium.RewardWrapper):
    """Teaches one skill: it rewards action 1, and nothing else."""

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, float(action == 1), *rest


class Lives(gymnasium.Wrapper):
    """Ends an episode after every second step, while the env under it goes on."""

    is_over = True

    def step(self, action):
        self.seen, reward, self.is_over, truncated, info = self.env.step(action)
        return self.seen, reward, self.is_over or self.unwrapped.time % 2 == 0, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed, options=options) if self.is_over or seed is not None else (self.seen, {})


@reset_function
def reset(state, random, observation):
    state[2] = observation[0] = 0


@step_function
def step(state, random, action, observation, reward):
    state[2] += 1
    reward[0] = (state[0] + state[1]) * (state[2] == 5)
    return state[2] == 5


class NativeLadder(NativeEnv):
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)
    parameters = (Parameter("pay", 1, 0, 1000), Parameter("bonus", 0, 0.0, 1000.0))
    state_size, max_episode_steps = 3, 50
    reset = reset
    step = step
