"""An env's agents, and the groups that share a network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.errors import ConfigError
from evopuffer.spaces.codecs import Codecs

SOLE_GROUP = "agent"
"""The name of a single-agent env's one group."""

Difference = tuple[str, object, object]
"""What differs, ours and theirs."""


@dataclass(frozen=True)
class Roster:
    codecs: Mapping[str, Codecs]
    """By group."""
    agents: Mapping[str, str] = field(default_factory=dict)
    """Each agent's group, in the order of an env copy's rows. A single-agent env has none."""
    teams: Sequence[int] = ()
    """In competition, the number of each agent's team."""

    @classmethod
    def alone(cls, codecs: Codecs) -> Self:
        return cls({SOLE_GROUP: codecs})

    @property
    def is_game(self) -> bool:
        return bool(self.agents)

    @property
    def size(self) -> int:
        """The rows of an env copy."""
        return len(self.agents) or 1

    @property
    def seats(self) -> int:
        """How many teams there are."""
        return max(self.teams, default=0) + 1

    @property
    def sole(self) -> Codecs:
        """Where all agents have the same."""
        return next(iter(self.codecs.values()))

    def is_in(self, group: str) -> NDArray[np.bool_]:
        """For each row of an env copy."""
        return np.array([own == group for own in self.agents.values()] or [True])

    def rows_of(self, group: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of the rows of whole env copies, which lie along the last axis."""
        return np.ascontiguousarray(rows[..., np.tile(self.is_in(group), rows.shape[-1] // self.size)])

    def check_fits(self, env: "Roster", holder: str, env_id: str) -> None:
        """`holder` is what was saved with this, such as "the policy"."""
        if difference := self.difference(env):
            what, ours, theirs = difference
            raise ConfigError(f"{holder} is for the {what} {ours}, but '{env_id}' has {theirs}")

    def difference(self, other: "Roster") -> Difference | None:
        """Why networks for this would be of no use with the other."""
        if list(self.agents) != list(other.agents):
            return "agents", list(self.agents) or "[one]", list(other.agents) or "[one]"
        if self.agents != other.agents:
            return "agent groups", dict(self.agents), dict(other.agents)
        return next(filter(None, (own.difference(other.codecs[group]) for group, own in self.codecs.items())), None)
