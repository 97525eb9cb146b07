"""Automatic domain randomization (Akkaya et al., 2019): each end of each parameter's range moves by the scores there.

Some training episodes fix one parameter at one end, and draw the others from their ranges. The ends are numbered in
the order of `curriculum.ranges`, with each range's low end before its high one.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import BaseModel, Field

from evopuffer.config.curriculum import CurriculumConfig, Ends
from evopuffer.curriculum.scores import SUCCESS_RATE, bounds, successes, z_score

# This fraction of the training episodes is played at the ends.
_BOUNDARY_FRACTION = 0.5
# An end is judged on this many of its latest episodes, so that those of a worse policy soon stop counting.
_REMEMBERED_EPISODES = 64


class RangeEnd(BaseModel):
    position: int = 0
    """Its place among the values that lead from `start` to its limit."""
    farthest: int = 0
    scores: list[float] = Field(default_factory=list)
    """The latest scores at that place. Without a threshold, they are 1 for a success and 0 for a failure."""


class Ranges:
    """It changes the ends in place, and keeps no other state."""

    def __init__(self, config: CurriculumConfig, ends: Sequence[RangeEnd]) -> None:
        self._config, self._ends = config, ends
        self._values = [values for own in config.ranges.values() for values in own.values_by_end]

    @property
    def current(self) -> dict[str, Ends]:
        reached = [values[end.position] for values, end in zip(self._values, self._ends, strict=True)]
        return dict(zip(self._config.ranges, zip(reached[::2], reached[1::2], strict=True), strict=True))

    @property
    def are_at_limits(self) -> bool:
        return all(end.position == len(values) - 1 for values, end in zip(self._values, self._ends, strict=True))

    @property
    def odds(self) -> list[float]:
        """The probability that an episode is played at each end. One that starts at its limit has nothing to show."""
        can_move = [len(values) > 1 for values in self._values]
        return [_BOUNDARY_FRACTION * own / sum(can_move) for own in can_move]

    def report(self) -> dict[str, dict[str, float | None]]:
        """Return each range's ends, with the mean of the latest scores at each."""
        means = [fmean(end.scores) if end.scores else None for end in self._ends]
        return {
            name: {"min": low, "max": high, "score_at_min": means[2 * i], "score_at_max": means[2 * i + 1]}
            for i, (name, (low, high)) in enumerate(self.current.items())
        }

    def add(self, scores: Mapping[int, Sequence[float]]) -> None:
        """Add a generation's scores, by the number of their end. All of those count, however many they are."""
        for number, own in scores.items():
            end, new = self._ends[number], successes(own) if self._config.threshold is None else list(own)
            end.scores = (end.scores + new)[-max(_REMEMBERED_EPISODES, len(new)) :]

    def move(self) -> tuple[bool, bool]:
        """Move each end whose scores are clearly good or bad. Return whether any has, and any to a new farthest."""
        config, has_moved, has_grown = self._config, False, False
        threshold = SUCCESS_RATE if config.threshold is None else config.threshold
        failure = threshold if config.demote_below is None else config.demote_below
        for values, end in zip(self._values, self._ends, strict=True):
            if not end.scores:
                continue
            lower, upper = bounds(end.scores, z_score(config.confidence), threshold)
            position = end.position + (lower >= threshold) - (upper < failure)
            if position != end.position and 0 <= position < len(values):
                has_moved, has_grown = True, has_grown or position > end.farthest
                end.position, end.farthest, end.scores = position, max(position, end.farthest), []
        return has_moved, has_grown
