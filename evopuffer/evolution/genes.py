"""The PPO settings that evolve: where they start and how they mutate.

Every gene moves on a log scale, of its value or, for the two decay rates, of 1 - value.
"""

import math
from dataclasses import dataclass

import numpy as np

from evopuffer.config.schema import Config, CountRange, DecayRange, GenesConfig, Range
from evopuffer.config.values import schedule_ends
from evopuffer.policy.member import Genes

_SMALLEST_FACTOR = 1.2
_LARGEST_FACTOR = 2.0


@dataclass(frozen=True)
class Gene:
    name: str
    bounds: Range

    def at(self, position: float) -> float:
        """The value that lies `position` of the way through the range."""
        low, high = self._scaled(self.bounds.min), self._scaled(self.bounds.max)
        return self._valid(self._scaled(low * (high / low) ** position))

    def mutated(self, value: float, rng: np.random.Generator) -> float:
        """Another value within the bounds, if there is one. A bound sends it the other way."""
        factor = math.exp(rng.uniform(math.log(_SMALLEST_FACTOR), math.log(_LARGEST_FACTOR)))
        for power in rng.permutation([-1, 1]).tolist():
            moved = self._scaled(self._scaled(value) * factor**power)
            if isinstance(self.bounds, CountRange) and round(moved) == value:
                moved = value + power
            if self._valid(moved) != value:
                return self._valid(moved)
        return value

    def _scaled(self, value: float) -> float:
        """To the scale that it moves on, and back: this is its own inverse."""
        return 1 - value if isinstance(self.bounds, DecayRange) else value

    def _valid(self, value: float) -> float:
        return self.bounds.clamp(round(value) if isinstance(self.bounds, CountRange) else value)


def gene_set(config: Config) -> list[Gene]:
    bounds: dict[str, Range] = dict(config.evolution.genes)
    # Above the size of a rollout the gene would change in the log and not in the update.
    sizes, most = config.evolution.genes.minibatch_size, config.rollout_steps
    bounds["minibatch_size"] = CountRange(min=min(sizes.min, most), max=min(sizes.max, most))
    return [Gene(name, each) for name, each in bounds.items()]


def configured_genes(config: Config) -> Genes:
    genes = {name: schedule_ends(getattr(config.ppo, name))[0] for name in GenesConfig.model_fields}
    return genes | {"minibatch_size": min(config.ppo.minibatch_size, config.rollout_steps)}


def spread_genes(config: Config, count: int, rng: np.random.Generator) -> list[Genes]:
    """A Latin hypercube: each gene's range is cut into `count` parts, and each part gets one member."""
    positions = [(gene, (rng.permutation(count) + rng.random(count)) / count) for gene in gene_set(config)]
    return [{gene.name: gene.at(float(each[member])) for gene, each in positions} for member in range(count)]
