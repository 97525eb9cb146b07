"""Small envs that each need one choice of a recipe, and one that records what it is given."""

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from pettingzoo import ParallelEnv


class Squares(gymnasium.Env):
    """It shows and pays the square of the time. Episodes end after 7 steps and are truncated after 11, by turns."""

    observation_space = spaces.Box(0, 200, (1,), np.float32)
    action_space = spaces.Box(-100, 100, (1,), np.float32)
    actions = []  # noqa: RUF012
    """The actions of every episode in this process."""

    def __init__(self):
        self.length = 11

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = 7 if seed is not None or self.length == 11 else 11
        self.actions.append([])
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.actions[-1].append(float(action[0]))
        time = len(self.actions[-1])
        return np.float32([time**2]), float(time**2), time == self.length == 7, time == 11, {}


class Drift(gymnasium.Env):
    """A point drifts in one of two directions. Only its place shows, and naming the direction pays."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)
    length = 20

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.direction, self.angle = 0, int(self.np_random.integers(2)), self.np_random.uniform(0, 6.3)
        self.place = self.np_random.uniform(-0.5, 0.5)
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        self.place += 0.04 * self.direction - 0.02
        # The action turns the second feature, so that the task is no bandit.
        self.angle += 0.5 * action - 0.25
        return self.observe(), float(action == self.direction), self.time == self.length, False, {}

    def observe(self):
        return np.float32([self.place, np.sin(self.angle)])


def drift_expert(observation, env):
    return env.unwrapped.direction


class TwoDrifts(ParallelEnv):
    """Each agent watches a point of its own."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("left", "right")

    def __init__(self):
        self.envs = {agent: Drift() for agent in self.possible_agents}

    def observation_space(self, agent):
        return Drift.observation_space

    def action_space(self, agent):
        return Drift.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.envs)
        seeds = [None, None] if seed is None else [2 * seed, 2 * seed + 1]
        starts = {agent: self.envs[agent].reset(seed=own)[0] for agent, own in zip(self.agents, seeds, strict=True)}
        return starts, {agent: {} for agent in self.agents}

    def step(self, actions):
        outcomes = {agent: env.step(actions[agent]) for agent, env in self.envs.items()}
        self.agents = [agent for agent, outcome in outcomes.items() if not outcome[2]]
        return tuple({agent: outcome[i] for agent, outcome in outcomes.items()} for i in range(5))


class Well(gymnasium.Env):
    """A well pays what is drawn from it and runs dry in about 50 of the episode's 1,000 steps."""

    observation_space = spaces.Box(0, 1, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.level = 0, 1.0
        return np.float32([self.level]), {}

    def step(self, action):
        drawn = 0.04 * self.level * action
        self.time, self.level = self.time + 1, self.level - drawn
        return np.float32([self.level]), float(drawn), False, self.time == 1000, {}


class LatePayment(gymnasium.Env):
    """The first action should match a cue, and is paid at the end. No later observation shows it."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=40):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        if self.time == 0:
            self.is_right = action == self.cue
        self.time += 1
        ended = self.time == self.length
        return np.float32([0, self.time / self.length]), float(ended and self.is_right), ended, False, {}


class Corridor(gymnasium.Env):
    """One of three actions goes on, and the others go back to the start. Only the far end pays."""

    action_space = spaces.Discrete(3)

    def __init__(self, length=12):
        self.length, self.observation_space = length, spaces.Discrete(length + 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = self.place = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        self.place = self.place + 1 if action == self.place * self.place % 3 else 0
        has_arrived = self.place == self.length
        return self.place, float(has_arrived), has_arrived, self.time == 2 * self.length, {}


def slow_pendulum():
    env = gymnasium.make("Pendulum-v1")
    env.unwrapped.dt = 0.002
    return env


def hidden_cartpole():
    return TransformObservation(gymnasium.make("CartPole-v1"), lambda state: state[::2], spaces.Box(-9, 9, (2,)))
