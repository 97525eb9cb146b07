"""Tournament selection decides which members survive, which are replaced by a child, and who the parents are."""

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

# Until this schedule progress, member 0 is neither dropped nor replaced. Early fitness favours short-sighted settings,
# above all a low gamma, and member 0 has the config's own settings, which are the likeliest to overtake them.
_GRACE_PERIOD = 0.4


@dataclass(frozen=True)
class SelectionState:
    """The state of the run that selection needs, besides the latest fitness."""

    leader: int
    generations_since_birth: int
    schedule_progress: float
    protects_first_member: bool = True


class Outcome(NamedTuple):
    survivors: list[int]
    """The numbers of the members in the next generation, in ascending order."""
    parents: dict[int, int]
    """This maps each survivor that is replaced by a child to the number of the child's parent."""
    leader: int


def run_tournament(
    fitness: Mapping[int, Fitness],
    size: int,
    selection_state: SelectionState,
    config: EvolutionConfig,
    rng: np.random.Generator,
) -> Outcome:
    """Keep the leader and the best of the rest, then let tournament winners replace the worst that clearly trail."""
    by_mean = ranking(fitness)
    leader = selection_state.leader
    is_out_of_patience = config.patience is not None and selection_state.generations_since_birth >= config.patience
    if leader not in fitness or not fitness[leader].known or is_out_of_patience:
        leader = by_mean[0]
    for rival in by_mean:
        episodes = min(fitness[rival].episodes, fitness[leader].episodes)
        threshold = _leader_threshold(config.noise_gate, len(fitness) - 1, episodes)
        if clearly_better(fitness[rival], fitness[leader], threshold):
            leader = rival
            break
    has_grace = selection_state.protects_first_member and selection_state.schedule_progress < _GRACE_PERIOD
    protected = [0] if has_grace and 0 in fitness and fitness[0].known else []
    staying = list(dict.fromkeys([leader, *protected, *by_mean]))[:size]
    ranked = [leader, *(number for number in by_mean if number in staying and number != leader)]

    top_half = [number for number in ranked[: math.ceil(size / 2)] if fitness[number].known]
    replaceable = [number for number in ranked[max(config.elites, 1) :] if number not in protected]
    allows_births = selection_state.schedule_progress < _LAST_REPLACEMENT
    at_risk = replaceable[::-1][: math.ceil(config.replace_share * size)] if allows_births else []
    parents = {}
    for rank, number in enumerate(ranked):
        diverged = not fitness[number].known
        if diverged or number in at_risk:
            better = top_half[:rank]
            parent = better[rng.integers(len(better), size=config.tournament_size).min()]
            is_forced = is_out_of_patience and number in at_risk[:1]
            if diverged or is_forced or clearly_better(fitness[parent], fitness[number], config.noise_gate):
                parents[number] = parent
    return Outcome(sorted(ranked), dict(sorted(parents.items())), leader)


def _leader_threshold(threshold: float, rivals: int, episodes: int) -> float:
    """Return the noise gate for replacing the leader, raised for the number of rivals (Bonferroni's correction)."""
    tail = NormalDist().cdf(-threshold) / max(rivals, 1)
    return student_quantile(-NormalDist().inv_cdf(tail), episodes) if threshold and tail else threshold


def clearly_better(one: Fitness, other: Fitness, threshold: float) -> bool:
    noise = threshold * math.hypot(one.standard_error, other.standard_error) if threshold else 0.0
    return one.mean - other.mean > noise
