"""Easy tasks in awkward forms: bad readings, constants, rare losses, clocks and loose bounds."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Task(gymnasium.Env):
    """Episodes of `length` steps. A subclass gives `observe`, and `reward` for the observation that it last gave."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = spaces.Discrete(2)
    length, truncates = 10, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        self.begin()
        return np.float32(self.observe()), {}

    def step(self, action):
        reward, self.time = float(self.reward(action)), self.time + 1
        is_over = self.time == self.length
        info = self.report()
        return np.float32(self.observe()), reward, is_over and not self.truncates, is_over and self.truncates, info

    def begin(self): ...

    def observe(self):
        return [0]

    def report(self):
        return {}


class Gauge(Task):
    """Pays 1 for saying whether a level is above its middle. Chance gets 5, and the best policy 10."""

    def __init__(self, reading="plain", each_step=0.0, at_end=0.0, wrong_penalty=0.0):
        self.reading, self.each_step, self.at_end = reading, each_step, at_end
        self.action_space, self.wrong_penalty = spaces.Discrete(6 if wrong_penalty else 2), wrong_penalty

    def observe(self):
        self.level, chance = self.np_random.standard_normal(), self.np_random.random()
        readings = {
            "plain": self.level,
            "glitch": 1e7 if chance < 0.002 else self.level,
            "marker": -9999 if chance < 0.05 else self.level,
            "heavy tail": np.exp(3 * self.level),
        }
        return [readings[self.reading]]

    def reward(self, action):
        if action > 1:
            return -self.wrong_penalty
        return (action == (self.level > 0)) + self.each_step + self.at_end * (self.time == self.length - 1)


class Gamble(Task):
    """Action 1 pays 1, but now and then loses `loss`. Action 0 pays nothing."""

    length = 1

    def __init__(self, chance, loss):
        self.chance, self.loss = chance, loss

    def reward(self, action):
        return action * (-self.loss if self.np_random.random() < self.chance else 1)


class Orchard(Task):
    """Each step plants a tree or picks from all trees. In 12 steps, the best is to plant 5 or 6 and pick 42."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float32)
    length, truncates = 12, True

    def __init__(self, clock):
        self.clock = clock

    def begin(self):
        self.trees = 1

    def observe(self):
        angle = 2 * np.pi * self.time / self.length
        clocks = {
            "counter": (self.time, 0),
            "wrapping counter": (self.time % self.length, 0),
            "last step": (self.time == self.length - 1, 0),
            "sine": (np.sin(angle), np.cos(angle)),
            "repeating": (self.time % 4, 0),
            "none": (0, 0),
        }
        return [self.trees + 0.2 * self.np_random.standard_normal(), *clocks[self.clock]]

    def reward(self, action):
        self.trees += action
        return (1 - action) * self.trees


class Aim(Task):
    """Costs the square of the action's distance from a target in `unit` times -1 to 1. Doing nothing costs 3.3."""

    def __init__(self, low, high, unit=1.0, has_target=True):
        self.action_space, self.unit, self.has_target = spaces.Box(low, high, (1,), np.float32), unit, has_target

    def observe(self):
        self.target = self.np_random.uniform(-1, 1) * self.has_target
        return [self.target]

    def reward(self, action):
        return -((float(action[0]) / self.unit - self.target) ** 2)


class Overshoot(Task):
    """The reward pays for ever more push, and `quality` is highest, at 0, for a mean push of 0.4."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def begin(self):
        self.push = 0.0

    def reward(self, action):
        self.push += action[0] / self.length
        return action[0] + self.np_random.standard_normal()

    def report(self):
        return {"quality": -abs(self.push - 0.4)}


def moderate_push(observation):
    return np.float32([0.4])


class TwoDoors(Task):
    """Nothing is seen, and the episode ends only once both doors have been tried, which greedy play never does."""

    def begin(self):
        self.tried = set()

    def step(self, action):
        self.tried.add(int(action))
        self.time += 1
        is_over = len(self.tried) == 2
        return np.zeros(1, np.float32), -1.0, is_over, False, {"tries": self.time} if is_over else {}


class Quiz(Task):
    """Asks for the answers to a few fixed questions, which say nothing about those of another `paper`."""

    observation_space = spaces.Box(-np.inf, np.inf, (8,), np.float32)

    def __init__(self, paper=0, questions=6):
        rng = np.random.default_rng(paper)
        self.questions, self.answers = rng.standard_normal((questions, 8)), rng.integers(2, size=questions)

    def observe(self):
        self.asked = self.np_random.integers(len(self.answers))
        return self.questions[self.asked]

    def reward(self, action):
        return action == self.answers[self.asked]

    def begin(self):
        self.right = 0

    def step(self, action):
        self.right += self.reward(action)
        return super().step(action)

    def report(self):
        return {"perfect": 1} if self.right == self.length else {}
