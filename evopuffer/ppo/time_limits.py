"""Decides from an env's steps whether its agent can see an episode's end coming.

If it can see a truncation coming, the time is part of the task, and that end is a terminal state. If it cannot, the
value of an observation has to stand for all times, so a truncated episode bootstraps.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from evopuffer.networks.spec import Floats

# With fewer ends than this, a feature could set them apart by chance.
_FEWEST_ENDS = 4
# An end stays visible for good after this many, over steps that span this many of the longest episodes.
_SETTLING_ENDS, _SETTLING_EPISODES = 32, 2

Range = list[list[float]]
"""The least and the greatest value of each feature, or an empty list if there have been no observations."""


class Observed(NamedTuple):
    """A rollout's observations, as [n, features], by their place before one kind of end."""

    others: Floats
    last: Floats
    """Those in which an episode's last step was taken."""
    final: Floats
    """Those that such a step led to. They are kept only for truncations."""

    @classmethod
    def of(cls, observations: Floats, is_real: NDArray[np.bool_], is_last: NDArray[np.bool_], final: Floats) -> Self:
        return cls(observations[is_real & ~is_last], observations[is_real & is_last], final)


class EndSummary(NamedTuple):
    """One process's rollout, in values that can travel as JSON."""

    ranges: list[Range]
    ends: int
    repeats_last: bool
    """Whether another observation had all of the values that the last observations have in common."""


class EndEvidence(BaseModel):
    ranges: list[Range] = [[], [], []]
    """The range of each field of Observed. They are dropped once the question is settled."""
    ends: int = 0
    steps: int = 0
    """For how many steps each env has been watched."""
    repeats_last: bool = False
    is_visible: bool = False
    is_settled: bool = False

    @property
    def is_hidden(self) -> bool:
        return self.is_settled and not self.is_visible

    def summarize(self, observed: Observed) -> EndSummary:
        repeats_last = False
        if self.ranges[1]:
            low, high = np.array(self.ranges[1])
            repeats_last = bool((observed.others[:, low == high] == low[low == high]).all(axis=1).any())
        return EndSummary(list(map(_range, observed)), len(observed.last), repeats_last)

    def add(self, summaries: Sequence[EndSummary], steps: int, longest_episode: int) -> None:
        # `repeats_last` says something only if it was checked against enough earlier ends.
        was_checked, common = self.ends >= _FEWEST_ENDS, _constant_features(self.ranges[1])
        for summary in summaries:
            pairs = zip(self.ranges, summary.ranges, strict=True)
            self.ranges = [_range(np.array(old + new)) for old, new in pairs]
            self.ends += summary.ends
            self.repeats_last |= summary.repeats_last
        self.steps += steps
        others, last, final = self.ranges
        if self.ends < _FEWEST_ENDS:
            return
        # A counter or a countdown passes the first test. A clock of a sine and a cosine passes only the second.
        is_apart = _is_apart(last, others) or (bool(final) and _is_apart(final, others))
        is_unique = was_checked and not self.repeats_last and common == _constant_features(last)
        self.is_visible = is_apart or is_unique
        is_confirmed = self.ends >= _SETTLING_ENDS and self.steps >= _SETTLING_EPISODES * longest_episode
        if (self.is_visible and is_confirmed) or (self.repeats_last and not is_apart):
            self.is_settled, self.ranges = True, [[], [], []]


def _range(observations: NDArray[np.floating]) -> Range:
    return [observations.min(axis=0).tolist(), observations.max(axis=0).tolist()] if len(observations) else []


def _constant_features(values: Range) -> int:
    return int(np.equal(values[0], values[1]).sum()) if values else 0


def _is_apart(ends: Range, others: Range) -> bool:
    """Return whether a threshold on one feature tells the ends from all other observations, if there are any."""
    return not others or bool((np.greater(ends[0], others[1]) | np.less(ends[1], others[0])).any())
