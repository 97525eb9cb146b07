"""What a pooled search remembers between generations, and the rules for restarting an island that has stalled.

An island is a set of members that learn from one batch and average their actors. A run has one. When that stalls, half
of the members start a second on new weights and other genes, until one of the two proves the better.
"""

import math
from collections.abc import Sequence
from statistics import mean

import numpy as np
from pydantic import BaseModel, Field

from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.selection import clearly_better

# An island gets this much schedule progress, and this many generations, before it can count as stalled.
_YOUNGEST_STALL, _FEWEST_POINTS = 0.15, 6
# It has stalled if the later part of its life raised its fitness by less than this fraction of the gain before.
_STALL_GAIN = 0.2
_MOST_POINTS = 64
_RECENT_GENERATIONS = 3


class Island(BaseModel):
    numbers: list[int]
    leader: int
    began: float = 0
    """The schedule progress at which it got new weights."""
    curve: list[tuple[float, float]] = Field(default_factory=list)
    """Pairs of schedule progress and the members' mean fitness."""
    wins: int = 0
    """For how many generations in a row it has clearly beaten the other island."""
    leads: list[tuple[float, float]] = Field(default_factory=list)
    """Its latest leads over the other island, each with its standard error."""

    def record(self, progress: float, fitness: float) -> None:
        # A resume with a larger budget lowers the progress, so the recorded points are rescaled to the new budget.
        if self.curve and progress < self.curve[-1][0]:
            factor = progress / self.curve[-1][0]
            self.began, self.curve = self.began * factor, [(at * factor, value) for at, value in self.curve]
        self.curve.append((progress, fitness))
        if len(self.curve) == _MOST_POINTS:
            # The two closest points are merged, so that the curve keeps its whole span in bounded space.
            i = int(np.argmin(np.diff([at for at, _ in self.curve])))
            self.curve[i : i + 2] = [tuple(np.mean(self.curve[i : i + 2], axis=0).tolist())]

    @property
    def is_restarted(self) -> bool:
        return self.began > 0

    def record_lead(self, own: Fitness, other: Fitness, threshold: float) -> None:
        self.wins = self.wins + 1 if clearly_better(own, other, threshold) else 0
        # An error that is unknown, from a single episode, is infinite, and a checkpoint's JSON could not hold that.
        if math.isfinite(error := math.hypot(own.standard_error, other.standard_error)):
            self.leads = [*self.leads, (own.mean - other.mean, error)][-_RECENT_GENERATIONS:]

    def leads_clearly(self, threshold: float) -> bool:
        """Return whether its latest leads, taken together, exceed `threshold` standard errors."""
        return sum(lead for lead, _ in self.leads) > threshold * math.hypot(*(error for _, error in self.leads))

    def has_stalled(self, progress: float) -> bool:
        """Compare the last quarter of the curve with the quarter before its middle."""
        if progress - self.began < _YOUNGEST_STALL or len(self.curve) < _FEWEST_POINTS:
            return False
        # Fitness has neither a unit nor a zero, so a gain can be measured only against the gain so far.
        gains = [fitness - self.curve[0][1] for _, fitness in self.curve]
        first, second, _, last = (part.mean() for part in np.array_split(gains, 4))
        return bool(last - second <= _STALL_GAIN * max(second - min(first, 0), 0))


class SearchState(BaseModel):
    """A field's alias is its name in checkpoints."""

    islands: list[Island] = Field(default_factory=list, alias="lineages")
    """The main island, and then any restarted one. There are none until a pooled run's first selection."""
    evidence: dict[int, float] = Field(default_factory=dict)
    """The moving average of each member's z-scores since its birth."""
    trials: dict[int, int] = Field(default_factory=dict)
    """The members whose architecture is on trial, and the generation after which each was born."""
    restarts: int = 0


def mean_fitness(members: Sequence[Fitness]) -> Fitness:
    error = math.hypot(*(member.standard_error for member in members)) / len(members)
    return Fitness(mean(member.mean for member in members), error, sum(member.episodes for member in members))
