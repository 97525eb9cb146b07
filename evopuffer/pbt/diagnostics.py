"""Measures, on steps that an island has already taken, what its task may need. Real returns then decide.

Two of the measures ask what helps to predict the change of the observation. They use ridge regression on random
features, and are scored on steps that it was not fitted to.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.spaces.actions import Head
from evopuffer.ppo.rollout import Trajectory

Values = NDArray[np.floating]

_FEWEST_STEPS = 300
_MOST_COLUMNS = 32
_RANDOM_FEATURES = 64
_RIDGE = 1e-3
_ROUNDING = 1e-5
# This keeps a gain small in a feature that is already predicted almost exactly.
_LEAST_ERROR = 0.02
# Standardized values are clipped here, so that a few outliers do not decide a regression.
_CLIP = 5.0
# Neighbouring steps are much alike, so they are held out in runs of this many.
_RUN_LENGTH = 8
# An episode's first steps are those that the default discount looks ahead to. It is long if many more follow.
_FIRST_STEPS, _SHORTEST_EPISODE = 100, 500


class Diagnostics(NamedTuple):
    memory_gain: float
    """The fraction of the variance of an observation's change that only the step before predicts."""
    action_gain: float
    """The most that the action predicts of one feature's change, as a fraction of what the observation leaves open."""
    step_size: float
    """The root mean square change in one step of the fastest feature, in its standard deviations."""
    reward_density: float
    """The fraction of the steps whose reward is not the commonest one."""
    positive_rate: float
    """The fraction of the steps whose reward is above 0."""
    ending_rate: float
    """The fraction of the steps that end in a terminal state, if the other steps' mean reward is negative."""
    action_signal: float = 1
    """The most that the observation predicts of a continuous action's variance. The rest is noise."""
    clipped_rate: float = 0
    """The fraction of the continuous actions that lie beyond a bound, counting the likelier bound of each dimension."""
    reward_decline: float = 0
    """The value of a RewardDecline, which needs more steps than `diagnose` is given."""


class RewardDecline:
    """How far the mean reward in the first steps of long episodes lies above that in the rest, in its deviations.

    A policy that takes what it can at once, and then earns little, may be looking too few steps ahead.
    """

    def __init__(self) -> None:
        self._counts, self._sums, self._squares = np.zeros((3, 2))
        self._origin: float | None = None

    def add(self, steps: Trajectory, lengths_before: NDArray[np.int64]) -> None:
        """`lengths_before` is how many steps each column's episode had had before these."""
        taken = lengths_before + np.cumsum(steps.is_real, axis=0)
        at_last_end = np.maximum.accumulate(np.where(steps.ended & steps.is_real, taken, 0), axis=0)
        taken[1:] -= at_last_end[:-1]
        is_later, rewards = (taken > _FIRST_STEPS)[steps.is_real], steps.rewards[steps.is_real]
        if self._origin is None and len(rewards):
            # Distances from one of the rewards keep the variance exact under a large offset.
            self._origin = float(rewards[0])
        for power, totals in enumerate((self._counts, self._sums, self._squares)):
            totals += np.bincount(is_later, (rewards - (self._origin or 0)) ** power, minlength=2)

    @property
    def value(self) -> float:
        count = self._counts.sum()
        if not 0 < self._counts[0] <= count * _FIRST_STEPS / _SHORTEST_EPISODE:
            return 0.0
        first, later = self._sums / self._counts
        variance = self._squares.sum() / count - (self._sums.sum() / count) ** 2
        return float((first - later) / np.sqrt(variance)) if variance > 0 else 0.0


def diagnose(trajectories: Sequence[Trajectory], head: Head, rng: np.random.Generator) -> Diagnostics | None:
    """Return None if there are too few steps. The trajectories hold only what the actor reads of an observation."""
    parts = zip(*map(_consecutive_steps, trajectories), strict=True)
    before, present, after, last_actions, actions = (np.concatenate(part).astype(np.float64) for part in parts)
    varying = np.flatnonzero((after != present).any(axis=0))
    if len(present) < _FEWEST_STEPS or not len(varying):
        return None
    targets = rng.permutation(varying)[:_MOST_COLUMNS]
    change, last_change = (after - present)[:, targets], (present - before)[:, targets]
    deviations = np.vstack([present, after])[:, targets].std(axis=0)
    step_size = np.sqrt(np.square(change).mean(axis=0)) / deviations
    # A clock's change varies only by rounding, whose pattern the step before would predict.
    change = change * (change.std(axis=0) > _ROUNDING * deviations)

    observed, acted = _standardized(present), _projected(_standardized(head.encoded(actions)), rng)
    # The features that are predicted are always among the inputs.
    observed = np.hstack([observed[:, targets], _projected(np.delete(observed, targets, axis=1), rng)])
    earlier = np.hstack([_standardized(last_change), _projected(_standardized(head.encoded(last_actions)), rng)])
    without_action = _with_random_features(observed, rng)
    with_action = np.hstack([without_action, acted, _with_random_features(np.hstack([observed, acted]), rng)])
    errors = [
        _held_out_errors(inputs, _standardized(change))
        for inputs in (without_action, with_action, np.hstack([with_action, earlier]))
    ]

    samples = actions[:, len(head.choices) : head.action_size]
    clipped = np.maximum((samples < head.limits[0]).mean(axis=0), (samples > head.limits[1]).mean(axis=0))

    rewards = np.concatenate([steps.rewards[steps.is_real] for steps in trajectories])
    terminated = np.concatenate([steps.terminated[steps.is_real] for steps in trajectories])
    return Diagnostics(
        memory_gain=float(np.mean(errors[1] - errors[2])),
        action_gain=float(np.max((errors[0] - errors[1]) / (errors[0] + _LEAST_ERROR))),
        step_size=float(step_size.max()),
        reward_density=float(1 - np.unique(rewards, return_counts=True)[1].max() / len(rewards)),
        positive_rate=float(np.mean(rewards > 0)),
        ending_rate=float(terminated.mean() * (rewards[~terminated].sum() < 0)),
        action_signal=float(1 - _held_out_errors(without_action, _standardized(samples)).min(initial=1)),
        clipped_rate=float(clipped.sum() / max(head.dimensions, 1)),
    )


def _consecutive_steps(steps: Trajectory) -> list[NDArray[np.float32]]:
    """Return three observations in a row from one episode, and the two actions between them."""
    goes_on = ~steps.is_boundary
    columns, times = np.nonzero((goes_on[:-1] & goes_on[1:]).T)
    observations = [steps.observations[times + offset, columns] for offset in range(3)]
    return [*observations, steps.actions[times, columns], steps.actions[times + 1, columns]]


def _standardized(values: Values) -> Values:
    deviation = values.std(axis=0)
    return np.clip((values - values.mean(axis=0)) / np.where(deviation > 0, deviation, 1), -_CLIP, _CLIP)


def _projected(values: Values, rng: np.random.Generator) -> Values:
    if values.shape[1] <= _MOST_COLUMNS:
        return values
    return _standardized(values @ rng.standard_normal((values.shape[1], _MOST_COLUMNS)))


def _with_random_features(values: Values, rng: np.random.Generator) -> Values:
    weights = rng.standard_normal((values.shape[1], _RANDOM_FEATURES)) / np.sqrt(values.shape[1])
    return np.hstack([values, np.maximum(values @ weights + rng.standard_normal(_RANDOM_FEATURES), 0)])


def _held_out_errors(inputs: Values, targets: Values) -> Values:
    """Return each target's mean squared error on a quarter of the steps, but at most that of predicting its mean."""
    is_held_out = np.arange(len(inputs)) // _RUN_LENGTH % 4 == 0
    inputs = inputs - inputs[~is_held_out].mean(axis=0)
    fitted = inputs[~is_held_out]
    covariance = fitted.T @ fitted / len(fitted) + _RIDGE * np.eye(inputs.shape[1])
    weights = np.linalg.solve(covariance, fitted.T @ targets[~is_held_out] / len(fitted))
    errors = np.square(inputs[is_held_out] @ weights - targets[is_held_out]).mean(axis=0)
    return np.minimum(errors / np.maximum(np.square(targets[is_held_out]).mean(axis=0), 1e-12), 1)
