"""What the search remembers between generations: the population as a list of islands.

An island is members with one network shape and one recipe that learn from one batch and average their actors. A block
is the members that one of the run's first islands had. It is one island, or is split between that and its challengers.
No member ever leaves its block, so blocks are what processes divide.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from evopuffer.config.genes import EnvGeneValues
from evopuffer.estimates import student_quantile
from evopuffer.networks.member import Member
from evopuffer.pbt.constraints import Multiplier
from evopuffer.pbt.diagnostics import Diagnostics
from evopuffer.pbt.fitness import Fitness, mean_fitness
from evopuffer.pbt.recipes import Recipe

EVIDENCE_DECAY = 0.85
EVIDENCE_ERROR = math.sqrt((1 - EVIDENCE_DECAY) / (1 + EVIDENCE_DECAY))
"""The standard error of a member's evidence, if its normal scores are pure noise."""

# An island gets this much schedule progress, and this many generations, before it can count as stalled.
_YOUNGEST_STALL, _FEWEST_POINTS = 0.15, 6
# It has stalled if the later part of its life raised its fitness by less than this fraction of the gain before.
_STALL_GAIN = 0.2
# It has also stalled if the last third of its curve stays within this fraction of its gain.
_LEVEL_RANGE = 0.1
# It is flat if it has gained less than this many times the mean change between two generations.
_FLAT_GAIN = 2
_MOST_POINTS = 64
_RECENT_GENERATIONS = 3


class Challenge(BaseModel):
    """How a challenger is doing against the oldest island of its block."""

    changes: Recipe = Field(default_factory=dict)
    """What is new in its recipe."""
    env_genes: EnvGeneValues = Field(default_factory=dict)
    """Its env genes, if those are what is new."""
    is_restart: bool = False
    reason: str = ""
    began: float = 0
    """The schedule progress at which it split off."""
    first_step: int = 0
    generations: int = 0
    wins: int = 0
    """For how many generations in a row it has been clearly better."""
    leads: list[tuple[float, float]] = Field(default_factory=list)
    """Its latest leads, each with its standard error."""
    degrees_of_freedom: int = 1000
    """Those of the latest error."""

    @property
    def is_shape(self) -> bool:
        return not (self.changes or self.env_genes)

    @property
    def is_gaining(self) -> bool:
        """Whether its latest leads, which may be negative, are larger than as many before them."""
        leads = [lead for lead, _ in self.leads[-2 * _RECENT_GENERATIONS :]]
        half = len(leads) // 2
        return half > 0 and sum(leads[-half:]) > sum(leads[:half])

    def record_lead(self, difference: Fitness, margin: float, threshold: float) -> None:
        """Only the lead beyond `margin` counts."""
        lead, error = difference.mean - margin, difference.standard_error
        # An error that is unknown, from a single episode, is infinite, and a checkpoint's JSON could not hold that.
        if not math.isfinite(error):
            self.wins = self.wins + 1 if lead > 0 and not threshold else 0
            return
        self.degrees_of_freedom, self.leads = difference.episodes - 1, [*self.leads, (lead, error)][-_MOST_POINTS:]
        self.wins = self.wins + 1 if self._is_clear(self.leads[-1:], threshold) else 0

    def leads_clearly(self, threshold: float) -> bool:
        """Return whether the later half of its leads, taken together, exceed `threshold` standard errors."""
        return self._is_clear(self.leads[-max(len(self.leads) // 2, _RECENT_GENERATIONS) :], threshold)

    def trails_clearly(self, threshold: float) -> bool:
        latest = self.leads[-_RECENT_GENERATIONS:]
        return len(latest) == _RECENT_GENERATIONS and self._is_clear(
            [(-lead, error) for lead, error in latest], threshold
        )

    def _is_clear(self, leads: Sequence[tuple[float, float]], threshold: float) -> bool:
        """Errors from few episodes are uncertain themselves, which Student's t allows for."""
        quantile = student_quantile(threshold, len(leads) * self.degrees_of_freedom + 1)
        return sum(lead for lead, _ in leads) > quantile * math.hypot(*(error for _, error in leads))


class ChallengeResult(BaseModel):
    island: int
    """The challenger's number."""
    changes: Recipe
    env_genes: EnvGeneValues = Field(default_factory=dict)
    is_restart: bool
    reason: str
    recipe: Recipe
    """The recipe of the island that it challenged."""
    first_step: int
    last_step: int
    fitness: float | None
    """Its mean fitness in its last generation. It is None if it diverged."""
    older_fitness: float | None
    won: bool
    had_stalled: bool = False
    """Whether the older island had stalled by then."""


class Island(BaseModel):
    number: int
    """Its number in the logs, which no other island of the run gets."""
    members: list[int]
    leader: int
    """The member that the others have to beat clearly."""
    began: float = 0
    """The schedule progress at which it, or the island that it came from, got new weights."""
    curve: list[tuple[float, float]] = Field(default_factory=list)
    """Pairs of schedule progress and the members' mean fitness."""
    last_birth: int = 0
    """The last generation after which one of its members was replaced."""
    challenge: Challenge | None = None
    recipe: Recipe = Field(default_factory=dict)
    pinned: dict[str, int | float] = Field(default_factory=dict)
    """The genes that its recipe sets. They are not mutated."""
    env_genes: EnvGeneValues = Field(default_factory=dict)
    multipliers: dict[str, Multiplier] = Field(default_factory=dict)
    """One for each constraint whose limit it has ever passed."""

    @property
    def has_q_critic(self) -> bool:
        """If so, its members are copies of one agent, which collect steps for it."""
        return "q_critic" in self.recipe

    @property
    def gain(self) -> float:
        """How far its latest fitness lies above its first."""
        return max(self.curve[-1][1] - self.curve[0][1], 0) if self.curve else 0.0

    @property
    def is_flat(self) -> bool:
        """Whether its fitness has gained no more than it varies from one generation to the next."""
        fitness = np.array([value for _, value in self.curve])
        return len(fitness) > 1 and bool(
            fitness[len(fitness) // 2 :].mean() - fitness[0] <= _FLAT_GAIN * np.abs(np.diff(fitness)).mean()
        )

    @property
    def multiplier_values(self) -> dict[str, float]:
        return {key: multiplier.value for key, multiplier in self.multipliers.items()}

    def fitness(self, by_member: Mapping[int, Fitness]) -> Fitness:
        return mean_fitness([by_member[number] for number in self.members])

    def record(self, progress: float, fitness: float) -> None:
        self.curve.append((progress, fitness))
        if len(self.curve) == _MOST_POINTS:
            # The two closest points are merged, so that the curve keeps its whole span in bounded space.
            i = int(np.argmin(np.diff([at for at, _ in self.curve])))
            self.curve[i : i + 2] = [tuple(np.mean(self.curve[i : i + 2], axis=0).tolist())]

    def has_stalled(self, progress: float) -> bool:
        """Compare the last quarter of the curve with the quarter before its middle. A smooth curve shows it sooner."""
        if progress - self.began < _YOUNGEST_STALL or len(self.curve) < _FEWEST_POINTS:
            return False
        # Fitness has neither a unit nor a zero, so a gain can be measured only against the gain so far.
        gains = np.array([fitness - self.curve[0][1] for _, fitness in self.curve])
        first, second, _, last = (part.mean() for part in np.array_split(gains, 4))
        latest = gains[-max(len(gains) // 3, _FEWEST_POINTS) :]
        is_level = np.ptp(latest) < _LEVEL_RANGE * latest.mean()
        return bool(self.is_flat or is_level or last - second <= _STALL_GAIN * max(second - min(first, 0), 0))


class Block(BaseModel):
    islands: list[Island]
    """The oldest island, and then its challengers."""
    last_shape: float = 0
    """The schedule progress at which its latest trial of a shape ended."""
    diagnostics: list[Diagnostics] = Field(default_factory=list)
    """What the steps of its latest generations as one island have shown."""

    @property
    def members(self) -> list[int]:
        return sorted(number for island in self.islands for number in island.members)


class SearchState(BaseModel):
    blocks: list[Block]
    leading_block: int = 0
    """The position of the block that the others have to beat clearly."""
    evidence: dict[int, float]
    """The moving average of each member's normal scores since its birth."""
    islands_made: int
    copies: int = 0
    """How many times a block has become a copy of another's island."""
    last_copy: int = 0
    """The last generation after which one did."""
    results: list[ChallengeResult] = Field(default_factory=list)
    results_before_stage: int = 0
    """How many of those are from earlier stages of the curriculum."""
    progress: float = 0
    """The schedule progress of the latest plan."""
    changes_made: int = 0
    """How many changes of `evolution.schedule` have been made."""

    @classmethod
    def first(cls, islands: Sequence[range]) -> Self:
        blocks = [
            Block(islands=[Island(number=number, members=list(members), leader=members[0])])
            for number, members in enumerate(islands)
        ]
        return cls(blocks=blocks, evidence=dict.fromkeys(range(islands[-1].stop), 0.0), islands_made=len(blocks))

    @property
    def islands(self) -> list[Island]:
        return [island for block in self.blocks for island in block.islands]

    @property
    def leader(self) -> int:
        return self.blocks[self.leading_block].islands[0].leader

    def island_of(self, member: int) -> Island:
        return next(island for island in self.islands if member in island.members)

    def block_of(self, member: int) -> Block:
        return next(block for block in self.blocks if member in block.members)

    def counterpart(self, member: int) -> int:
        """Return the member that has the same place in the oldest island of its block, or else the member itself."""
        oldest = self.block_of(member).islands[0]
        place = self.island_of(member).members.index(member)
        return oldest.members[place] if place < len(oldest.members) else member

    def advance_to(self, progress: float) -> None:
        """A resume with a larger budget lowers the progress, so all that was recorded is rescaled to the new budget."""
        factor, self.progress = progress / self.progress if progress < self.progress else 1, progress
        for block in self.blocks:
            block.last_shape *= factor
        for island in self.islands:
            island.began *= factor
            island.curve = [(at * factor, fitness) for at, fitness in island.curve]
            if island.challenge:
                island.challenge.began *= factor

    def split(self, block: Block, island: Island, members: Sequence[int], challenge: Challenge) -> Island:
        """Give some of an island's members to a new challenger, which the first of them leads."""
        island.members = [number for number in island.members if number not in members]
        if island.leader in members:
            island.leader = island.members[0]
        own = {"number": self.islands_made, "members": sorted(members), "leader": members[0]}
        challenger = island.model_copy(update=own, deep=True)
        challenger.challenge = challenge
        block.islands.append(challenger)
        self.islands_made += 1
        return challenger

    def split_by_shape(self, members: Sequence[Member]) -> None:
        """Leave each island the members of its commonest shape, and make a challenger of every other shape."""
        specs = {member.number: member.specs for member in members}
        for block in self.blocks:
            for island in list(block.islands):
                shapes: dict[tuple[object, ...], list[int]] = {}
                for number in island.members:
                    shapes.setdefault(tuple(specs[number].values()), []).append(number)
                for numbers in sorted(shapes.values(), key=len, reverse=True)[1:]:
                    self.split(block, island, numbers, Challenge(began=self.progress))

    def forget_fitness(self) -> None:
        """Nothing that was measured on one stage of a curriculum says anything of another."""
        self.evidence = dict.fromkeys(self.evidence, 0.0)
        self.results_before_stage = len(self.results)
        for block in self.blocks:
            block.diagnostics = []
        for island in self.islands:
            island.curve = []
            if island.challenge:
                island.challenge.wins, island.challenge.leads = 0, []
