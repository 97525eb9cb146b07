"""From fitness to a plan: who stays, and who is replaced by a child of whom."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np

from evopuffer.config.schema import EvolutionConfig

# Later than this in its schedules, a child would have no time to prove anything.
_LAST_BIRTH = 0.85


@dataclass(frozen=True)
class Fitness:
    """The mean score of some episodes. A diverged member has none, and a mean of NaN."""

    mean: float
    standard_error: float
    episodes: int

    @classmethod
    def of(cls, returns: Sequence[float]) -> Self:
        count = len(returns)
        error = float(np.std(returns, ddof=1)) / math.sqrt(count) if count > 1 else math.inf
        return cls(float(np.mean(returns)) if count else math.nan, error, count)

    @property
    def known(self) -> bool:
        return math.isfinite(self.mean)


@dataclass(frozen=True)
class Standing:
    """What selection knows besides the latest fitness."""

    leader: int
    barren_generations: int
    """Since the last birth."""
    schedule_share: float


@dataclass(frozen=True)
class Plan:
    survivors: list[int]
    """The numbers in the next generation, in ascending order."""
    parents: dict[int, int]
    """For each survivor that is replaced by a child, the child's parent."""
    leader: int


def ranking(fitness: Mapping[int, Fitness]) -> list[int]:
    """Best first. Unknown fitness ranks last, and the lower number wins a tie."""
    return sorted(fitness, key=lambda number: (-fitness[number].mean if fitness[number].known else math.inf, number))


def plan_generation(
    fitness: Mapping[int, Fitness], size: int, standing: Standing, config: EvolutionConfig, rng: np.random.Generator
) -> Plan:
    """Keep the leader and the best of the rest, then let tournament winners replace the worst that clearly trail."""
    by_mean, leader = ranking(fitness), standing.leader
    is_stale = config.patience is not None and standing.barren_generations >= config.patience
    if leader not in fitness or not fitness[leader].known or is_stale:
        leader = by_mean[0]
    for rival in by_mean:
        gate = _gate_to_depose(
            config.noise_gate, len(fitness) - 1, min(fitness[rival].episodes, fitness[leader].episodes)
        )
        if _clearly_better(fitness[rival], fitness[leader], gate):
            leader = rival
            break
    ranked = [leader, *(number for number in by_mean if number != leader)][:size]

    top_half = [number for number in ranked[: math.ceil(size / 2)] if fitness[number].known]
    first_at_risk = max(size - math.ceil(config.replace_share * size), config.elites, 1)
    parents = {}
    for rank, number in enumerate(ranked):
        diverged = not fitness[number].known
        if diverged or (rank >= first_at_risk and standing.schedule_share < _LAST_BIRTH):
            parent = top_half[rng.integers(len(top_half), size=config.tournament_size).min()]
            gives_way = is_stale and rank == size - 1
            if diverged or gives_way or _clearly_better(fitness[parent], fitness[number], config.noise_gate):
                parents[number] = parent
    return Plan(sorted(ranked), dict(sorted(parents.items())), leader)


def _gate_to_depose(gate: float, rivals: int, episodes: int) -> float:
    """Raised so that luck passes it no more often, though several rivals try and their errors are only estimates.

    That is Bonferroni's correction, and then the first terms of the series for Student's quantile.
    """
    tail = NormalDist().cdf(-gate) / max(rivals, 1)
    if not gate or not tail:
        return gate
    z, freedom = -NormalDist().inv_cdf(tail), max(episodes - 1, 1)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _clearly_better(one: Fitness, other: Fitness, gate: float) -> bool:
    noise = gate * math.hypot(one.standard_error, other.standard_error) if gate else 0.0
    return one.mean - other.mean > noise
