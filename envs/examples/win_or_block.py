"""A player of PettingZoo's Connect Four that takes a win, or else blocks a loss, or else plays at random.

evopuffer evaluate runs/connect_four --opponent envs/examples/win_or_block.py:play
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_DIRECTIONS = ((0, 1), (1, 0), (1, 1), (1, -1))


def play(observation: dict[str, Any], mask: NDArray[Any], rng: np.random.Generator) -> int:
    board, columns = observation["observation"], np.flatnonzero(mask).tolist()
    # Row 0 is the top, and the first plane holds the mover's own pieces.
    free_rows = (len(board) - 1 - board.sum(axis=(0, 2))).tolist()
    for plane in (0, 1):
        pieces = set(map(tuple, np.argwhere(board[:, :, plane]).tolist()))
        if urgent := [column for column in columns if _makes_four(pieces, free_rows[column], column)]:
            return int(rng.choice(urgent))
    return int(rng.choice(columns))


def _makes_four(pieces: set[tuple[int, ...]], row: int, column: int) -> bool:
    return any(
        all(i == 0 or (row + i * down, column + i * right) in pieces for i in range(first, first + 4))
        for down, right in _DIRECTIONS
        for first in range(-3, 1)
    )
