"""What both learners need to make a batch: moments, the scale of the advantages, and shuffled minibatches.

The loops are compiled, since members are updated on threads, and NumPy's many small calls would wait for the GIL.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.networks.normalizer import Moments
from evopuffer.ppo.objective import Indices, Settings

_RARE_REWARDS = 2.0
"""Advantages are scaled as if every batch held at least this many of the largest rewards. Otherwise a batch that
happens to hold none of a rare loss would move the policy as far toward the risk as one with the loss moves it back."""
_USUAL_ADVANTAGE = 4.0
"""`max_grad_norm` grows in proportion as the largest reward's standardized advantage exceeds this. Otherwise just
the minibatches that hold such a reward would be clipped, and it would count for less than it is worth."""


def moments_of(values: NDArray[Any], is_counted: NDArray[np.bool_]) -> Moments:
    """Return the moments of the counted entries. `values` has the shape of `is_counted`, or one more axis."""
    columns = values.shape[-1] if values.ndim > is_counted.ndim else 1
    mean, variance = np.zeros((2, columns))
    count = _mean_and_variance(values.reshape(is_counted.size, columns), is_counted.ravel(), mean, variance)
    return Moments(mean, variance, count)


def advantage_scale(deviation: float, count: int, largest_reward: float, settings: Settings) -> tuple[float, Settings]:
    """Return what `count` advantages of that deviation are divided by, and the settings that then suit them."""
    deviation += 1e-8
    scale = max(deviation, largest_reward * (_RARE_REWARDS / count) ** 0.5)
    return scale, settings._replace(
        # These two would otherwise outweigh the advantages of every batch without a large reward.
        entropy_coef=settings.entropy_coef * deviation / scale,
        magnet_coef=settings.magnet_coef * deviation / scale,
        max_grad_norm=settings.max_grad_norm * max(largest_reward / scale / _USUAL_ADVANTAGE, 1),
    )


def minibatch_bounds(samples: int, epochs: int, size: int, sequence_length: int = 1) -> Indices:
    """Return a Batch's `bounds`. A minibatch has whole sequences, and about `size` samples.

    A remainder of less than half a minibatch joins the last one, or a few samples would get a whole Adam step.
    """
    sequences, size = -(-samples // sequence_length), max(round(size / sequence_length), 1)
    starts = range(0, max((2 * sequences + size) // (2 * size), 1) * size, size)
    bounds = [*(epoch * sequences + start for epoch in range(epochs) for start in starts), epochs * sequences]
    return np.array(bounds) * sequence_length


def shuffled_order(samples: int, epochs: int, rng: np.random.Generator, sequence_length: int = 1) -> Indices:
    """Return a Batch's `order`. Every epoch uses every sample, and sequences stay together."""
    sequences = -(-samples // sequence_length)
    order = np.empty(epochs * sequences, np.int64)
    _shuffle(rng.random((epochs, sequences)), order)
    if sequence_length == 1:
        return order
    # The last sequence may wrap around to the first samples.
    return (sequence_length * order[:, None] + np.arange(sequence_length)).ravel() % samples


@kernel
def _mean_and_variance(
    values: NDArray[Any], is_counted: NDArray[np.bool_], mean: NDArray[np.float64], variance: NDArray[np.float64]
) -> int:
    """Fill `mean` and `variance`, which start as zeros, and return the count. Two passes keep a large offset exact."""
    count = 0
    for n in range(len(values)):
        if is_counted[n]:
            count += 1
            for i in range(len(mean)):
                mean[i] += values[n, i]
    for i in range(len(mean)):
        mean[i] /= max(count, 1)
    weight = 1 / max(count, 1)
    for n in range(len(values)):
        if is_counted[n]:
            for i in range(len(mean)):
                variance[i] += weight * (values[n, i] - mean[i]) * (values[n, i] - mean[i])
    return count


@kernel
def _shuffle(uniform: NDArray[np.float64], order: Indices) -> None:
    """Write a permutation for each row of `uniform`, one after another (Fisher and Yates, inside out)."""
    count = uniform.shape[1]
    for epoch in range(len(uniform)):
        first = epoch * count
        for i in range(count):
            other = first + int(uniform[epoch, i] * (i + 1))
            order[first + i] = order[other]
            order[other] = i
