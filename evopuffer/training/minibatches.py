"""The order in which an update visits its samples."""

import numpy as np
from numpy.typing import NDArray


def shuffled_minibatches(
    samples: int, epochs: int, size: int, rng: np.random.Generator, sequence: int = 1
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A Batch's `order` and `bounds`. Every epoch uses every sample once.

    A remainder of less than half a minibatch joins the one before it, since a few samples would get a whole
    Adam step for their noise. Runs of `sequence` neighbours stay together; the last may wrap around to the start.
    """
    runs, size = -(-samples // sequence), max(round(size / sequence), 1)
    starts = np.arange(max((2 * runs + size) // (2 * size), 1)) * size
    bounds = np.append(np.arange(epochs)[:, None] * runs + starts, epochs * runs)
    order = np.concatenate([rng.permutation(runs) for _ in range(epochs)])
    return (
        order if sequence == 1 else (sequence * order[:, None] + np.arange(sequence)).ravel() % samples
    ), bounds * sequence
