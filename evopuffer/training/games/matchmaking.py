"""Whom a member meets in its training games, and in which seat."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.member import Member

ITSELF = -1


@dataclass(frozen=True)
class Field:
    """Everyone who can be played against, frozen: the population, and then the pool of past winners."""

    members: list[Member]
    pool: list[Member]

    @property
    def everyone(self) -> list[Member]:
        return self.members + self.pool

    def place(self, number: int) -> int:
        return [member.number for member in self.members].index(number)

    def peers(self, number: int) -> list[int]:
        """Places in `everyone`, as are the next."""
        return [place for place, each in enumerate(self.members) if each.number != number and not each.diverged]

    @property
    def ancestors(self) -> list[int]:
        """Newest first."""
        return list(range(len(self.members), len(self.everyone)))[::-1]


def draw_games(
    field: Field, number: int, self_play: float, seats: int, rng: np.random.Generator, shape: tuple[int, ...]
) -> NDArray[np.int64]:
    """[..., 2]: the member's seat, and its opponent or ITSELF. Peers and past winners get equal shares."""
    kinds = [each for each in (field.peers(number), field.ancestors) if each]
    odds = [self_play, *((1 - self_play) / len(kinds) / len(each) for each in kinds for _ in each)]
    opponents = rng.choice([ITSELF, *(place for each in kinds for place in each)], shape, p=odds)
    return np.stack([rng.integers(seats, size=shape), opponents], axis=-1)
