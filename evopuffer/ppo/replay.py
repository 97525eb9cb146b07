"""The replay: the latest steps of all islands, as the env gave them, for a Q-critic to learn from.

Steps are numbered from the run's first. The steps of one env's rollout have consecutive numbers.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.networks.spec import Floats, NetworkSpec
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.rollout import Trajectory


class Steps(NamedTuple):
    observations: Floats
    actions: Floats
    """These are the raw samples, before they were clipped."""
    next_observations: Floats
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    ended: NDArray[np.bool_]
    continues: NDArray[np.bool_]
    """Whether the step with the next number follows this one in its episode."""


class Transitions(NamedTuple):
    """The value of each action is `rewards + discounts * value(next_observations)`."""

    observations: Floats
    actions: Floats
    rewards: NDArray[np.float64]
    discounts: NDArray[np.float64]
    next_observations: Floats


class QOptions(NamedTuple):
    """How a Q-critic is to learn from the replay."""

    updates: int
    """How many gradient steps it is to have taken in all."""
    gamma: float
    progress: float
    rules: ReturnRules
    rng: np.random.Generator


def step_bytes(spec: NetworkSpec) -> int:
    return sum(field.nbytes for field in _zeros(spec, 1))


class Replay:
    """It holds the steps from `start` up to `end`, and drops the oldest when it is full."""

    def __init__(self, spec: NetworkSpec, capacity: int, start: int = 0) -> None:
        self._steps, self._capacity = _zeros(spec, capacity), capacity
        self.start = self.end = start

    def add(self, steps: Steps) -> None:
        self.end += len(steps.rewards)
        self.start = max(self.start, self.end - self._capacity)
        kept = min(len(steps.rewards), self._capacity)
        rows = np.arange(self.end - kept, self.end) % self._capacity
        for name, new in steps._asdict().items():
            getattr(self._steps, name)[rows] = new[len(new) - kept :]

    def clear(self) -> None:
        self.start = self.end

    def between(self, start: int, end: int) -> Steps:
        """Return a copy of those of the steps that are still held."""
        rows = np.arange(max(start, self.end - self._capacity), end) % self._capacity
        return Steps._make(field[rows] for field in self._steps)

    def transitions(self, numbers: NDArray[np.int64], count: int, gamma: float, rules: ReturnRules) -> Transitions:
        """Sum up to `count` rewards from each of these steps on. A sum stops at the end of an episode or a rollout."""
        steps, first = self._steps, numbers % self._capacity
        last, rewards, discounts = first, np.zeros(len(first)), np.ones(len(first))
        is_open = np.ones(len(first), np.bool_)
        for offset in range(count):
            last = np.where(is_open, (first + offset) % self._capacity, last)
            rewards += is_open * discounts * rules.rewards(steps.rewards[last], steps.ended[last])
            discounts[is_open] *= gamma
            is_open &= steps.continues[last]
        discounts[self._is_terminal(rules)[last]] = 0
        return Transitions(
            steps.observations[first], steps.actions[first], rewards, discounts, steps.next_observations[last]
        )

    def largest_return(self, gamma: float, rules: ReturnRules) -> float:
        """Return a bound on the size of any discounted sum of these rewards. A terminal reward can come only once."""
        rows = np.arange(self.start, self.end) % self._capacity
        sizes = np.abs(rules.rewards(self._steps.rewards[rows], self._steps.ended[rows]))
        is_terminal = self._is_terminal(rules)[rows]
        return float(sizes[~is_terminal].max(initial=0) / (1 - gamma) + sizes[is_terminal].max(initial=0))

    def _is_terminal(self, rules: ReturnRules) -> NDArray[np.bool_]:
        return self._steps.terminated if rules.bootstraps_truncation else self._steps.ended


class ReplayView(NamedTuple):
    """The steps that a replay held at some moment."""

    replay: Replay
    start: int
    end: int


def steps_of(trajectory: Trajectory) -> Steps:
    next_observations = trajectory.observations[1:].copy()
    next_observations[trajectory.truncation_times, trajectory.truncation_columns] = trajectory.final_observations
    is_real = trajectory.is_real
    continues = ~trajectory.ended & np.pad(is_real[1:], ((0, 1), (0, 0)))
    outcomes = trajectory.rewards, trajectory.terminated, trajectory.ended, continues
    fields = trajectory.observations[:-1], trajectory.actions, next_observations, *outcomes
    return Steps._make(field.swapaxes(0, 1)[is_real.T] for field in fields)


def _zeros(spec: NetworkSpec, count: int) -> Steps:
    sizes = spec.row_size, spec.head.dimensions, spec.row_size
    vectors = [np.zeros((count, size), np.float32) for size in sizes]
    return Steps._make([*vectors, np.zeros(count), *np.zeros((3, count), np.bool_)])
