"""Tournament selection, among an island's members or among blocks: who is replaced, and by a child of whom."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from evopuffer.config.evolution import EvolutionConfig
from evopuffer.estimates import student_quantile
from evopuffer.pbt.fitness import Fitness, ranking

# No member is replaced for its fitness after this schedule progress, since a child would have no time to improve.
_LAST_REPLACEMENT = 0.85


@dataclass(frozen=True)
class SelectionState:
    """The state of the run that selection needs, besides the latest fitness."""

    leader: int
    generations_since_birth: int
    schedule_progress: float


class Outcome(NamedTuple):
    parents: dict[int, int]
    """This maps each contestant that is replaced to the one that it becomes a child of."""
    leader: int


def run_tournament(
    fitness: Mapping[int, Fitness], selection_state: SelectionState, config: EvolutionConfig, rng: np.random.Generator
) -> Outcome:
    """Find the leader, and then let tournament winners replace the worst contestants that clearly trail."""
    by_mean = ranking(fitness)
    leader = selection_state.leader
    is_out_of_patience = config.patience is not None and selection_state.generations_since_birth >= config.patience
    if not fitness[leader].known or is_out_of_patience:
        leader = by_mean[0]
    for rival in by_mean:
        episodes = min(fitness[rival].episodes, fitness[leader].episodes)
        threshold = _leader_threshold(config.noise_gate, len(fitness) - 1, episodes)
        if clearly_better(fitness[rival], fitness[leader], threshold):
            leader = rival
            break
    ranked = [leader, *(number for number in by_mean if number != leader)]
    top_half = [number for number in ranked[: math.ceil(len(ranked) / 2)] if fitness[number].known]
    replaceable = ranked[max(config.elites, 1) :]
    allows_births = selection_state.schedule_progress < _LAST_REPLACEMENT
    at_risk = replaceable[::-1][: math.ceil(config.replace_share * len(ranked))] if allows_births else []
    parents = {}
    for rank, number in enumerate(ranked):
        diverged = not fitness[number].known
        if diverged or number in at_risk:
            better = top_half[:rank]
            parent = better[rng.integers(len(better), size=config.tournament_size).min()]
            is_forced = is_out_of_patience and number in at_risk[:1]
            if diverged or is_forced or clearly_better(fitness[parent], fitness[number], config.noise_gate):
                parents[number] = parent
    return Outcome(dict(sorted(parents.items())), leader)


def _leader_threshold(threshold: float, rivals: int, episodes: int) -> float:
    """Return the noise gate for replacing the leader, raised for the number of rivals (Bonferroni's correction)."""
    tail = NormalDist().cdf(-threshold) / max(rivals, 1)
    return student_quantile(-NormalDist().inv_cdf(tail), episodes) if threshold and tail else threshold


def clearly_better(one: Fitness, other: Fitness, threshold: float) -> bool:
    noise = threshold * math.hypot(one.standard_error, other.standard_error) if threshold else 0.0
    return one.mean - other.mean > noise
