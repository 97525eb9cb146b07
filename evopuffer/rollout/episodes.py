"""The raw returns of each env's latest training episodes."""

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.sources.batch import DROPPED, IDLE, Rows


class RecentEpisodes:
    def __init__(self, rows: int, quota: int) -> None:
        # Per row: a ring of returns, how many episodes have ended, and the episode in flight.
        self._returns = np.zeros((rows, quota))
        self._counts = np.zeros(rows, np.int64)
        self._return_so_far = np.zeros(rows)
        self._length_so_far = np.zeros(rows, np.int64)

    def add(self, rewards: NDArray[np.float64], ended: NDArray[np.bool_], kinds: NDArray[np.uint8]) -> None:
        _add(rewards, ended, kinds, self._returns, self._counts, self._return_so_far, self._length_so_far)

    def forget(self, rows: Rows) -> None:
        self._counts[rows] = self._return_so_far[rows] = self._length_so_far[rows] = 0

    def sample(self, rows: Rows, window: int, longest: int) -> list[float]:
        """The same number of latest returns from each of `rows`.

        Taking whatever has ended would favour short episodes, which end more often and sooner. There are none
        if no episode ended in the last `window` steps, or if one has outrun `longest`: the rest are then stale.
        """
        ages, quota = self._length_so_far[rows], self._returns.shape[1]
        if ages.min() >= window or ages.max() > longest:
            return []
        back = np.arange(1, min(self._counts[rows].min(), quota) + 1)
        return self._returns[rows[:, None], (self._counts[rows, None] - back) % quota].ravel().tolist()


@kernel
def _add(
    rewards: NDArray[np.float64],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    returns: NDArray[np.float64],
    counts: NDArray[np.int64],
    return_so_far: NDArray[np.float64],
    length_so_far: NDArray[np.int64],
) -> None:
    for t in range(len(rewards)):
        for row in range(len(counts)):
            if kinds[t, row] == DROPPED:
                return_so_far[row], length_so_far[row] = 0.0, 0
            if kinds[t, row] >= IDLE:
                continue
            return_so_far[row] += rewards[t, row]
            length_so_far[row] += 1
            if ended[t, row]:
                returns[row, counts[row] % returns.shape[1]] = return_so_far[row]
                counts[row] += 1
                return_so_far[row], length_so_far[row] = 0.0, 0
