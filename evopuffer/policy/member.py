"""A member of the population, as immutable plain data."""

from collections.abc import Mapping
from dataclasses import dataclass

from evopuffer.policy.network import Network, NetworkSpec
from evopuffer.policy.normalizer import Moments, Scaler

Genes = Mapping[str, float]


@dataclass(frozen=True)
class Learner:
    """What one agent group has learned. A normalizer that is switched off has no moments."""

    network: Network
    observation_moments: Moments | None
    return_moments: Moments | None

    @property
    def scaler(self) -> Scaler:
        return Scaler.of(self.observation_moments, self.network.spec.row_size)


@dataclass(frozen=True)
class Member:
    number: int
    """Its place in the population. A child takes the number of the member that it replaces."""
    genes: Genes
    learners: Mapping[str, Learner]
    diverged: bool = False

    @property
    def specs(self) -> dict[str, NetworkSpec]:
        return {group: learner.network.spec for group, learner in self.learners.items()}

    @property
    def first_spec(self) -> NetworkSpec:
        """For where one shape has to stand for all groups."""
        return next(iter(self.specs.values()))
