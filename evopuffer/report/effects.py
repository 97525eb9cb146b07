"""Estimates what each gene did to fitness, from a run's logs. docs/runs.md explains how to read the result.

A *lifetime* is one member from its birth to its replacement, so it has one set of genes. Its advantage is how far its
fitness lay above that of the members beside it, on average over its generations. A gene's effect is a curve fitted
through the lifetimes. Its error comes from their scatter about that curve, and not from their many generations, since a
lifetime is better or worse for all of its genes at once, and for its luck.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.report.record import RunRecord
from evopuffer.storage.logs import Row

Values = NDArray[np.float64]

NETWORK_SIZE = "network size"

# This is the chance that a report calls any gene important if none is.
_FALSE_ALARMS = 0.01
# A lifetime with this many generations has half the weight of a very long one.
_HALF_WEIGHT_GENERATIONS = 3
# A gene's curve is a parabola if it took this many values, and that leaves this many degrees of freedom. Else a line.
_VALUES_FOR_PARABOLA, _FREEDOM_FOR_PARABOLA = 4, 5
# A value worked if its fitted fitness lacks no more than this fraction of the gene's effect.
_WORKED_WITHIN = 0.25


@dataclass(frozen=True)
class GeneEffect:
    name: str
    scale: str
    values: Values
    """The gene's value in each lifetime."""
    advantages: Values
    """Each lifetime's advantage, less what the other important genes account for. A higher one is always better."""
    fitted: Values
    effect: float
    """The fitted fitness of the best value that was tried, less that of the worst."""
    margin: float
    """Half the width of the effect's interval. It is infinite if there are too few lifetimes to tell."""
    rivals: tuple[str, ...] = ()
    """The genes that varied with this one, and would explain the same differences."""

    @property
    def is_significant(self) -> bool:
        return self.effect > self.margin

    @property
    def strength(self) -> float:
        return self.effect / self.margin if self.margin else math.inf if self.effect else 0.0

    @property
    def range_that_worked(self) -> tuple[float, float]:
        worked = self.values[self.fitted >= self.fitted.max() - _WORKED_WITHIN * self.effect]
        return float(worked.min()), float(worked.max())


def gene_effects(runs: Sequence[RunRecord]) -> list[GeneEffect]:
    """Return an effect for each gene that varied in these runs of one config, with the strongest evidence first.

    Genes are taken into the model one at a time, while one has evidence. Each is then judged beside those taken.
    """
    lifetimes = _Lifetimes(runs)
    taken: list[str] = []
    while others := [lifetimes.effect(name, taken) for name in lifetimes.genes if name not in taken]:
        if not (best := max(others, key=lambda effect: effect.strength)).is_significant:
            break
        taken.append(best.name)
    effects = {name: lifetimes.effect(name, [other for other in taken if other != name]) for name in lifetimes.genes}
    for name in taken:
        rest = [other for other in taken if other != name]
        stand_ins = [
            other
            for other in lifetimes.genes
            if other not in taken
            and lifetimes.effect(other, rest).is_significant
            and not lifetimes.effect(name, [*rest, other], tests=1).is_significant
        ]
        for gene in [name, *stand_ins] if stand_ins else ():
            rivals = tuple(other for other in [name, *stand_ins] if other != gene)
            effects[gene] = replace(lifetimes.effect(gene, rest), rivals=rivals)
    return sorted(
        effects.values(), key=lambda gene: (not gene.is_significant, -gene.effect * gene.is_significant, -gene.strength)
    )


class _Lifetimes:
    def __init__(self, runs: Sequence[RunRecord]) -> None:
        groups = [group for number, run in enumerate(runs) for group in _compared_groups(run, number)]
        rows = [(lifetime, row) for group in groups for lifetime, row in group.items()]
        numbers = {lifetime: number for number, lifetime in enumerate(dict(rows))}
        self._lifetime_of_row = np.array([numbers[lifetime] for lifetime, _ in rows], int)
        self._group_of_row = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        generations = np.bincount(self._lifetime_of_row)
        self._root_weights = np.sqrt(generations / (generations + _HALF_WEIGHT_GENERATIONS))
        # Members are compared only within a run and an island, so each of those costs a degree of freedom.
        self._freedom = len(numbers) - len({lifetime[:2] for lifetime in numbers})
        sign = runs[0].config.fitness.sign
        fitness = [
            [None if row["fitness"] is None else sign * row["fitness"] for row in group.values()] for group in groups
        ]
        # A member that diverged counts as the worst of its group.
        filled = [np.nan_to_num(means, nan=np.nanmin(means)) for means in (np.array(group, float) for group in fitness)]
        self._advantages = self._centred(np.concatenate([[], *filled]))
        genes = [row["genes"] | {NETWORK_SIZE: row["parameters"]} for row in dict(rows).values()]
        names = [name for name in (*HYPERPARAMETERS, NETWORK_SIZE) if all(name in lifetime for lifetime in genes)]
        values = {name: np.array([lifetime[name] for lifetime in genes], float) for name in names}
        self.genes = {
            name: by_lifetime
            for name, by_lifetime in values.items()
            if self._centred(by_lifetime[self._lifetime_of_row]).round(12).any()
        }

    def effect(self, name: str, beside: Sequence[str], tests: int | None = None) -> GeneEffect:
        """Fit the gene beside others. Scheffé's interval allows for picking the best and worst values from the fit."""
        # The import takes a fifth of a second.
        from scipy.special import fdtri

        values, powers = self.genes[name], self._powers(name)
        columns = np.hstack([powers, *map(self._powers, beside)])
        design = np.column_stack([self._centred(column[self._lifetime_of_row]) for column in columns.T])
        weighted, degree = design * self._root_weights[:, None], powers.shape[1]
        inverse = np.linalg.pinv(weighted, rcond=1e-6)
        coefficients = inverse @ (self._advantages * self._root_weights)
        residuals, fitted = self._advantages - design @ coefficients, powers @ coefficients[:degree]
        contrast = (powers[fitted.argmax()] - powers[fitted.argmin()]) @ inverse[:degree]
        rank, rank_of_others = (
            np.linalg.matrix_rank(matrix, 1e-6) if matrix.size else 0 for matrix in (weighted, weighted[:, degree:])
        )
        margin = math.inf
        if (freedom := self._freedom - rank) > 0 and rank == rank_of_others + degree:
            variance = np.sum((residuals * self._root_weights) ** 2) / freedom
            critical = fdtri(degree, freedom, 1 - _FALSE_ALARMS / (tests or len(self.genes)))
            margin = math.sqrt(degree * critical * variance * np.sum(contrast**2))
        fitted = fitted - fitted.mean()
        return GeneEffect(name, _scale(name, values), values, fitted + residuals, fitted, float(np.ptp(fitted)), margin)

    def _powers(self, name: str) -> Values:
        values = self.genes[name]
        scale = _scale(name, values)
        position = values if scale == "linear" else np.log(values if scale == "log" else 1 - values)
        position = (position - position.mean()) / position.std()
        is_parabola = len(set(values)) >= _VALUES_FOR_PARABOLA and self._freedom - 2 >= _FREEDOM_FOR_PARABOLA
        return np.column_stack([position, position**2] if is_parabola else [position])

    def _centred(self, by_row: Values) -> Values:
        """Subtract each group's mean from its rows, and return each lifetime's mean of what is left."""
        group_means = np.bincount(self._group_of_row, by_row) / np.bincount(self._group_of_row)
        return np.bincount(self._lifetime_of_row, by_row - group_means[self._group_of_row]) / np.bincount(
            self._lifetime_of_row
        )


def _scale(name: str, values: Values) -> str:
    scale = HYPERPARAMETERS[name].scale if name in HYPERPARAMETERS else "log"
    return "linear" if np.min(1 - values if scale == "1-x" else values) <= 0 else scale


def _compared_groups(run: RunRecord, number: int) -> Iterator[dict[tuple[int, ...], Row]]:
    """Yield the rows of members that can be compared, by lifetime.

    Members of one island begin each generation on the same actor. A member that is alone keeps its parent's weights and
    fitness, so it is compared with the others only until it is replaced.
    """
    births = {(birth["member"], birth["generation"]) for birth in run.births}
    are_alone = len(run.config.population.islands()) == run.config.population.size
    born: dict[int, int] = {}
    groups: dict[tuple[int, int], dict[tuple[int, ...], Row]] = defaultdict(dict)
    for row in run.metrics:
        member, generation, island = row["member"], row["generation"], 0 if are_alone else row["island"]
        if (member, generation) in births:
            born[member] = generation
        if not (are_alone and member in born) and (row["fitness"] is not None or row["diverged"]):
            groups[generation, island][number, island, member, born.get(member, 0)] = row
    yield from (group for group in groups.values() if sum(row["fitness"] is not None for row in group.values()) > 1)
