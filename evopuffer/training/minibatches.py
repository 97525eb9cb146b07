"""The order in which an update visits its samples."""

import numpy as np
from numpy.typing import NDArray


def shuffled_minibatches(
    samples: int, epochs: int, size: int, rng: np.random.Generator
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A Batch's `order` and `bounds`. Every epoch uses every sample once.

    A remainder of less than half a minibatch joins the one before it, since a few samples would get a whole
    Adam step for their noise.
    """
    starts = np.arange(max((2 * samples + size) // (2 * size), 1)) * size
    bounds = np.append(np.arange(epochs)[:, None] * samples + starts, epochs * samples)
    return np.concatenate([rng.permutation(samples) for _ in range(epochs)]), bounds
