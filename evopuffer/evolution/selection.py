"""From fitness to a plan: who stays, and who is replaced by a child of whom."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from evopuffer.config.schema import EvolutionConfig


@dataclass(frozen=True)
class Fitness:
    """The mean raw return of some episodes. A diverged member has none, and a mean of NaN."""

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
class Plan:
    survivors: list[int]
    """The numbers in the next generation, in ascending order."""
    parents: dict[int, int]
    """For each survivor that is replaced by a child, the child's parent."""


def ranking(fitness: Mapping[int, Fitness]) -> list[int]:
    """Best first. Unknown fitness ranks last, and the lower number wins a tie."""
    return sorted(fitness, key=lambda number: (-fitness[number].mean if fitness[number].known else math.inf, number))


def plan_generation(
    fitness: Mapping[int, Fitness], size: int, config: EvolutionConfig, rng: np.random.Generator
) -> Plan:
    """Keep the best `size` members, then let tournament winners replace the worst that clearly trail them."""
    ranked = ranking(fitness)[:size]
    top_half = [number for number in ranked[: math.ceil(size / 2)] if fitness[number].known]
    first_at_risk = max(size - math.ceil(config.replace_share * size), config.elites)
    parents = {}
    for rank, number in enumerate(ranked):
        diverged = not fitness[number].known
        if diverged or rank >= first_at_risk:
            parent = top_half[rng.integers(len(top_half), size=config.tournament_size).min()]
            if diverged or _clearly_better(fitness[parent], fitness[number], config.noise_gate):
                parents[number] = parent
    return Plan(sorted(ranked), dict(sorted(parents.items())))


def _clearly_better(leader: Fitness, other: Fitness, gate: float) -> bool:
    noise = gate * math.hypot(leader.standard_error, other.standard_error) if gate else 0.0
    return leader.mean - other.mean > noise
