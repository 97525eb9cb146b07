"""What a run has seen of its env's rewards, and the transform that they get before they are scaled.

A constant in the reward is subtracted, where that cannot change which policy is best. ppo/reward_sizes.py has the rules
for glitches and huge penalties, and docs/learner.md the reasons.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from evopuffer.envs.buffers import DROPPED, IDLE
from evopuffer.jit import kernel
from evopuffer.ppo.reward_sizes import POWERS, Limits, RewardSizes, SizeCount, count_size, size_counts

# The mean reward is subtracted in part from this many deviations away from 0, and wholly from one deviation more.
_CENTRING_DEVIATIONS = 1.0
# A constant shows in the first rollout, or in this many rewards. A mean that comes later has been earned by learning,
# and subtracting it would keep moving the critic's targets.
_FIRST_REWARDS = 16
# A mean that is this far from 0 is subtracted even if it came later, or if the critic can tell the time.
_LARGE_OFFSET_DEVIATIONS = 10.0
# An offset that moves by this many deviations changes the scale of the returns.
_RESCALING_DEVIATIONS = 3.0
# Rewards that vary by less than this fraction of their mean are constant, apart from rounding.
_ROUNDING = 1e-12
# An action is likely if its probability is this fraction of the geometric mean over its member's actions, or more.
_LIKELY_FRACTION = 0.5

Offsets = tuple[float, float]
"""What is subtracted from the reward before an episode's last step, and what in that step."""


class Outcomes(NamedTuple):
    """What followed the steps of a rollout, as [T, columns]."""

    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    ended: NDArray[np.bool_]
    kinds: NDArray[np.uint8]
    log_probs: NDArray[np.float32]
    episode_steps: NDArray[np.int64]
    """The length so far of each column's episode before the rollout. `summarize` advances it in place."""


class RewardTransform(NamedTuple):
    offsets: Offsets = (0.0, 0.0)
    limits: Limits = Limits()
    episode_length: int = 0
    """The length of every episode, if they all end in a terminal state after that many steps."""
    is_applied: bool = False
    """Whether the rewards are transformed already, as they have to be before they are summed or get a bonus."""
    action_repeat: int = 1
    """A reward is the sum over this many env steps."""

    def __call__(self, rewards: NDArray[np.float64], ended: NDArray[np.bool_]) -> NDArray[np.float64]:
        if self.is_applied:
            return rewards
        step_offset, end_offset = self.offsets
        return self.limits(rewards - np.where(ended, end_offset, step_offset) if any(self.offsets) else rewards)

    def value_offset(self, gamma: float) -> float:
        """Return the discounted sum of what is subtracted, on average over the steps of an episode."""
        step_offset = self.offsets[0] * self.action_repeat
        end_offset = self.offsets[1] + step_offset - self.offsets[0]
        if not self.episode_length:
            return step_offset / (1 - gamma) if gamma < 1 else 0.0
        discounts = gamma ** np.arange(-(-self.episode_length // self.action_repeat))
        return float(np.mean(step_offset * (discounts.cumsum() - discounts) + end_offset * discounts))


class ReturnRules(NamedTuple):
    """How an agent group's steps are turned into returns. A run derives these from all the steps that it has taken."""

    rewards: RewardTransform = RewardTransform()
    bootstraps_truncation: bool = True


class RewardSummary(NamedTuple):
    """One process's rollout, in values that can travel as JSON."""

    moments: list[list[list[float]]]
    """For each member, the count, mean and variance of the rewards before an episode's last step, and then in it."""
    sizes: list[SizeCount]
    shortest_ended: int
    longest: int
    has_terminated: bool
    has_truncated: bool


class RewardStatistics(BaseModel):
    moments: list[list[float]] = Field(default_factory=lambda: [[0.0] * 3, [0.0] * 3])
    had_constant: list[bool] = Field(default_factory=lambda: [False, False])
    """For each of the two moments, whether the mean of its first rewards lay far from 0."""
    sizes: RewardSizes = Field(default_factory=RewardSizes)
    large_offsets: Offsets = (0.0, 0.0)
    """The sizes are those of the rewards less these."""
    shortest_ended: int = 0
    """The length of the shortest episode that has ended, or 0 if none has."""
    longest: int = 0
    has_terminated: bool = False
    has_truncated: bool = False

    @property
    def has_one_length(self) -> bool:
        return self.shortest_ended == self.longest

    @property
    def rare_variance(self) -> float:
        """The variance that the largest rewards add to an episode's return, as far as they are rare."""
        return self.sizes.rare_variance(episodes=self.moments[1][0])

    def summarize(self, outcomes: Outcomes, members: int) -> RewardSummary:
        moments, sizes = np.zeros((members, 2, 3)), np.zeros((4, 2, POWERS))
        episodes = _summarize(*outcomes, *self.large_offsets, moments, sizes)
        return RewardSummary(moments.tolist(), size_counts(sizes), *episodes)

    def add(self, summaries: Sequence[RewardSummary], bootstraps: bool) -> None:
        """`bootstraps` says whether a truncated episode is taken to go on."""
        self.sizes.add([size for summary in summaries for size in summary.sizes])
        first_parts = [part for part, (count, _, _) in enumerate(self.moments) if count < _FIRST_REWARDS]
        for summary in summaries:
            for member in summary.moments:
                self.moments = [_joined(old, new) for old, new in zip(self.moments, member, strict=True)]
            self.shortest_ended = min(filter(None, (self.shortest_ended, summary.shortest_ended)), default=0)
            self.longest = max(self.longest, summary.longest)
            self.has_terminated |= summary.has_terminated
            self.has_truncated |= summary.has_truncated
        for part in first_parts:
            _, mean, variance = self.moments[part]
            self.had_constant[part] = bool(_offset(mean, variance, _CENTRING_DEVIATIONS))
        large_offsets = self._offsets(bootstraps, _LARGE_OFFSET_DEVIATIONS)
        if self._are_far_apart(large_offsets, self.large_offsets):
            self.large_offsets, self.sizes = large_offsets, RewardSizes()

    def transform(self, bootstraps: bool, is_time_hidden: bool) -> RewardTransform:
        limits, has_terminal_states = self.sizes.limits(), self._has_terminal_states(bootstraps)
        if limits.lowers_penalty:
            # The mean is then mostly that of the penalties.
            offsets = self.large_offsets
        else:
            is_timed = has_terminal_states and not is_time_hidden
            offsets = self._offsets(bootstraps, _LARGE_OFFSET_DEVIATIONS if is_timed else _CENTRING_DEVIATIONS)
        return RewardTransform(offsets, limits, self.longest if self.has_one_length and has_terminal_states else 0)

    def changes_scale(self, old: RewardTransform, new: RewardTransform) -> bool:
        """Return whether the returns under the new transform are far smaller, or around another offset."""
        has_shrunk = 2 * self.sizes.largest_under(new.limits) < self.sizes.largest_under(old.limits)
        return has_shrunk or self._are_far_apart(old.offsets, new.offsets)

    @property
    def _deviation(self) -> float:
        deviations = [(math.sqrt(variance), mean) for _, mean, variance in self.moments]
        return max(deviation if deviation > _ROUNDING * abs(mean) else 0.0 for deviation, mean in deviations)

    def _has_terminal_states(self, bootstraps: bool) -> bool:
        return self.has_terminated or (self.has_truncated and not bootstraps)

    def _offsets(self, bootstraps: bool, least_deviations: float) -> Offsets:
        # A constant reward for each step makes longer episodes better or worse, if the agent can change their length.
        if not self._deviation or (self._has_terminal_states(bootstraps) and not self.has_one_length):
            return 0.0, 0.0
        step_offset, end_offset = (
            _offset(mean, variance, least_deviations if had_constant else _LARGE_OFFSET_DEVIATIONS)
            for (_, mean, variance), had_constant in zip(self.moments, self.had_constant, strict=True)
        )
        return step_offset, end_offset if self.has_one_length else step_offset

    def _are_far_apart(self, one: Offsets, other: Offsets) -> bool:
        return max(abs(one[0] - other[0]), abs(one[1] - other[1])) > _RESCALING_DEVIATIONS * self._deviation


def _joined(old: Sequence[float], new: Sequence[float]) -> list[float]:
    """Join two counts, means and variances (Chan, Golub and LeVeque, 1979)."""
    count, shift = old[0] + new[0], new[1] - old[1]
    fraction = new[0] / max(count, 1)
    variance = (1 - fraction) * (old[2] + fraction * shift * shift) + fraction * new[2]
    return [count, old[1] + fraction * shift, variance]


def _offset(mean: float, variance: float, least_deviations: float) -> float:
    """The offset sets in gradually, so that the critic's targets do not jump when the mean nears the threshold."""
    deviations = abs(mean) / math.sqrt(variance) if variance else math.inf
    return mean * min(max(deviations - least_deviations, 0), 1)


@kernel
def _summarize(
    rewards: NDArray[np.float64],
    terminated: NDArray[np.bool_],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    log_probs: NDArray[np.float32],
    episode_steps: NDArray[np.int64],
    step_offset: float,
    end_offset: float,
    moments: NDArray[np.float64],
    sizes: NDArray[np.float64],
) -> tuple[int, int, bool, bool]:
    """Fill `moments` and `sizes`, which start as zeros, and return the last four fields of a RewardSummary."""
    width, shortest, longest, has_terminated, has_truncated = rewards.shape[1] // len(moments), 0, 0, False, False
    # Sums of the distances from a member's first reward stay exact under a large offset.
    firsts = np.zeros((len(moments), 2))
    for p in range(len(moments)):
        columns, total, steps = range(p * width, (p + 1) * width), 0.0, 0
        for t in range(len(rewards)):
            for n in columns:
                if kinds[t, n] < IDLE:
                    total, steps = total + log_probs[t, n], steps + 1
        least_likely = total / max(steps, 1) + math.log(_LIKELY_FRACTION)
        for t in range(len(rewards)):
            for n in columns:
                if kinds[t, n] == DROPPED:
                    episode_steps[n] = 0
                if kinds[t, n] >= IDLE:
                    continue
                end = int(ended[t, n])
                if not moments[p, end, 0]:
                    firsts[p, end] = rewards[t, n]
                distance = rewards[t, n] - firsts[p, end]
                moments[p, end, 0] += 1
                moments[p, end, 1] += distance
                moments[p, end, 2] += distance * distance
                count_size(rewards[t, n] - (end_offset if end else step_offset), log_probs[t, n] >= least_likely, sizes)
                episode_steps[n] += 1
                longest = max(longest, episode_steps[n])
                if end:
                    shortest = min(shortest or longest, episode_steps[n])
                    has_terminated |= terminated[t, n]
                    has_truncated |= not terminated[t, n]
                    episode_steps[n] = 0
        for end in range(2):
            count = max(moments[p, end, 0], 1)
            mean = moments[p, end, 1] / count
            moments[p, end, 1] = firsts[p, end] + mean
            moments[p, end, 2] = max(moments[p, end, 2] / count - mean * mean, 0)
    return shortest, longest, has_terminated, has_truncated
