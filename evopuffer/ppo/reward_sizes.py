"""Counts a run's rewards by their size, and finds the two kinds that would drown out the rest for no good reason.

One is a glitch: a reward or two that are thousands of times as large as any other. The other is a flat, huge penalty
that the agent has learned to avoid. Every other reward counts in full, however large and rare.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from evopuffer.errors import EnvError
from evopuffer.jit import inner_loop

# Sizes are counted by their power of two, from minus this to this. The squares of larger ones would overflow.
_LARGEST_POWER = 400
POWERS = 2 * _LARGEST_POWER + 1

# Rewards are of another order than the rest if they are this many times as large, with none in between.
_ORDER = 64.0
# A size belongs to the task once it has occurred this often, or if it is at most this many times one that has.
_FEWEST_OCCURRENCES, _GLITCH_FACTOR = 3, 4096.0
# Any other is clipped to this many times the largest that does.
_GLITCH_MARGIN = 4.0

# A penalty can be lowered if it made up this fraction of the rewards in its first rollouts. A rare one never is.
_COMMON_FRACTION, _LEARNING_ROLLOUTS = 0.01, 24
# It is lowered to this many times any other reward, and any difference between penalties.
_PENALTY_MARGIN = 12.0
# If the policy's likely actions still incur it after those rollouts, it is part of the task, or too low to avoid. It
# then doubles with every so many of them, up to its true size.
_OCCURRENCES_PER_DOUBLING = 16

# A reward is rare if there is less than this many of it in an episode. A score may then have missed it.
_RARE_FRACTION = 0.1
# That matters if it is this many times as large as any common reward.
_RARE_FACTOR = 16.0


class SizeCount(NamedTuple):
    """The rewards of one sign whose sizes have the same power of two."""

    sign: int
    power: int
    occurrences: int
    likely: int
    """How many of them followed an action that was about as likely as most, and so was no exploration."""
    least: float
    greatest: float


class Limits(NamedTuple):
    glitch: float = math.inf
    """Rewards are clipped to this size."""
    penalty: float = math.inf
    lowered_penalty: float = math.inf
    """A loss of `penalty` or more is lowered by the difference of the two, so differences between losses stay."""
    largest: float = 0.0
    """The size of the largest reward that an update has to expect, though its batch may hold none."""

    @property
    def lowers_penalty(self) -> bool:
        return self.lowered_penalty < self.penalty

    def __call__(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        clipped = np.minimum(np.maximum(rewards, -self.glitch), self.glitch)
        if not self.lowers_penalty:
            return clipped
        return np.maximum(clipped, -self.lowered_penalty) + np.minimum(clipped + self.penalty, 0)


class RewardSizes(BaseModel):
    counts: list[SizeCount] = Field(default_factory=list)
    """These are in order of size. Rewards of 0 are not counted."""
    penalty_rollouts: int = 0
    """How many rollouts there have been since the first with a penalty of another order than the other rewards."""
    was_common: bool = False
    """Whether such penalties were common in the first of those rollouts."""
    early_likely: int = 0
    """How many of them followed a likely action in those first rollouts."""

    def add(self, rollout: Sequence[SizeCount]) -> None:
        joined = {size[:2]: size for size in self.counts}
        for new in map(SizeCount._make, rollout):
            if new.power >= _LARGEST_POWER:
                raise EnvError(
                    f"the env gave a reward of {new.sign * new.greatest:.3g}, which is too large to compute with; "
                    "give a penalty or a bonus a size that an episode's return can have"
                )
            old = joined.get(new[:2], new._replace(occurrences=0, likely=0))
            counts = old.occurrences + new.occurrences, old.likely + new.likely
            extremes = min(old.least, new.least), max(old.greatest, new.greatest)
            joined[new[:2]] = SizeCount(new.sign, new.power, *counts, *extremes)
        self.counts = sorted(joined.values(), key=lambda size: (size.greatest, size.sign))
        if penalties := self._split()[1]:
            self.penalty_rollouts += 1
            if self.penalty_rollouts <= _LEARNING_ROLLOUTS:
                self.was_common = _occurrences(penalties) >= _COMMON_FRACTION * _occurrences(self.counts)
                self.early_likely = sum(size.likely for size in penalties)

    def limits(self) -> Limits:
        ordinary, recurring = self._without_glitches()
        if not recurring:
            return Limits(largest=max((size.greatest for size in ordinary), default=0.0))
        largest = ordinary[-1].greatest
        glitch = _GLITCH_FACTOR * recurring if len(ordinary) == len(self.counts) else _GLITCH_MARGIN * largest
        others, penalties = self._split()
        if not (penalties and self.was_common):
            return Limits(glitch, largest=largest)
        penalty = min(size.least for size in penalties)
        spread, doublings = penalties[-1].greatest - penalty, self._unavoided(penalties) / _OCCURRENCES_PER_DOUBLING
        lowered = min(_PENALTY_MARGIN * max(spread, others[-1].greatest) * 2 ** min(doublings, 1000), penalty)
        return Limits(glitch, penalty, lowered, lowered + spread)

    def largest_under(self, limits: Limits) -> float:
        extremes = np.array([size.sign * size.greatest for size in self.counts])
        return float(np.abs(limits(extremes)).max(initial=0))

    def rare_variance(self, episodes: float) -> float:
        """Return what the rewards that are both rare and far larger than the others add to a return's variance."""
        if (limits := self.limits()).lowers_penalty:
            return self._unavoided(self._split()[1]) * limits.penalty**2 / max(episodes, 1)
        common, rare = list(self._without_glitches()[0]), list[SizeCount]()
        while len(common) > 1 and _occurrences([*rare, common[-1]]) < _RARE_FRACTION * episodes:
            rare.append(common.pop())
        large = [size for size in rare if size.greatest >= _RARE_FACTOR * common[-1].greatest]
        return sum(size.occurrences * size.greatest**2 for size in large) / max(episodes, 1)

    def _unavoided(self, penalties: Sequence[SizeCount]) -> int:
        return max(sum(size.likely for size in penalties) - self.early_likely, 0)

    def _without_glitches(self) -> tuple[list[SizeCount], float]:
        """Return the other counts, and the largest size that has recurred, which is 0 if none has."""
        count = 0
        for recurring in reversed(self.counts):
            count += recurring.occurrences
            if count >= _FEWEST_OCCURRENCES:
                limit = _GLITCH_FACTOR * recurring.greatest
                return [size for size in self.counts if size.greatest <= limit], recurring.greatest
        return self.counts, 0.0

    def _split(self) -> tuple[list[SizeCount], list[SizeCount]]:
        """Return the other rewards and the penalties, which are the losses of the highest order if no gain is of it."""
        counts = self._without_glitches()[0]
        gaps = [i for i, (low, high) in enumerate(pairwise(counts), 1) if high.least >= _ORDER * low.greatest]
        if gaps and all(size.sign < 0 for size in counts[gaps[-1] :]):
            return counts[: gaps[-1]], counts[gaps[-1] :]
        return counts, []


@inner_loop
def count_size(reward: float, is_likely: bool, sizes: NDArray[np.float64]) -> None:
    """`sizes` is [4, 2, POWERS]: the last four fields of a SizeCount, for gains and for losses, by their power."""
    if reward:
        side, size = int(reward < 0), abs(reward)
        place = _LARGEST_POWER + min(max(math.frexp(size)[1], -_LARGEST_POWER), _LARGEST_POWER)
        sizes[2, side, place] = min(sizes[2, side, place], size) if sizes[0, side, place] else size
        sizes[3, side, place] = max(sizes[3, side, place], size)
        sizes[0, side, place] += 1
        sizes[1, side, place] += is_likely


def size_counts(sizes: NDArray[np.float64]) -> list[SizeCount]:
    """Read the table that `count_size` has filled."""
    sides, places = sizes[0].nonzero()
    rows = zip(sides.tolist(), places.tolist(), *sizes[:, sides, places].tolist(), strict=True)
    return [
        SizeCount(1 - 2 * side, place - _LARGEST_POWER, int(count), int(likely), least, greatest)
        for side, place, count, likely, least, greatest in rows
    ]


def _occurrences(counts: Sequence[SizeCount]) -> int:
    return sum(size.occurrences for size in counts)
