"""Selects, standardizes and shuffles the samples of an update.

These steps are compiled, since members are updated on threads, and NumPy's many small calls would wait for the GIL.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.networks.normalizer import Moments
from evopuffer.ppo.objective import Indices, Samples, Settings

RARE_REWARDS = 2.0
"""Advantages are scaled as if every batch held at least this many of the largest rewards. Otherwise a batch that
happens to hold none of a rare loss would move the policy as far toward the risk as one with the loss moves it back."""
USUAL_ADVANTAGE = 4.0
"""`max_grad_norm` grows in proportion as the largest reward's standardized advantage exceeds this. Otherwise just
the minibatches that hold such a reward would be clipped, and it would count for less than it is worth."""


def selected(parts: Sequence[Samples], indices: Sequence[Indices]) -> Samples:
    """Join the samples `indices[i]` of each part."""
    count, start = sum(map(len, indices)), 0
    joined = Samples._make(np.empty((count, *field.shape[1:]), field.dtype) for field in parts[0])
    for part, part_indices in zip(parts, indices, strict=True):
        _copy_samples(part, part_indices, joined, start)
        start += len(part_indices)
    return joined


def moments_of(values: NDArray[Any], is_counted: NDArray[np.bool_]) -> Moments:
    """Return the moments of the counted entries. `values` has the shape of `is_counted`, or one more axis."""
    columns = values.shape[-1] if values.ndim > is_counted.ndim else 1
    mean, variance = np.zeros((2, columns))
    count = _mean_and_variance(values.reshape(is_counted.size, columns), is_counted.ravel(), mean, variance)
    return Moments(mean, variance, count)


def standardize_advantages(samples: Samples, settings: Settings, largest_reward: float) -> Settings:
    """Standardize over the whole batch, in place, and return the settings that suit the advantages' new scale.

    The objective then does not depend on the minibatch size. A batch with only one chosen action is left as it is,
    since subtracting the mean would make its advantage 0.
    """
    moments = moments_of(samples.advantages, samples.chosen)
    if moments.count < 2:
        return settings
    own_deviation = moments.variance.item() ** 0.5 + 1e-8
    deviation = max(own_deviation, largest_reward * (RARE_REWARDS / moments.count) ** 0.5)
    advantages = samples.advantages
    advantages -= moments.mean.item()
    advantages /= deviation
    return settings._replace(
        # The entropy bonus would otherwise outweigh the advantages of every batch without a large reward.
        entropy_coef=settings.entropy_coef * own_deviation / deviation,
        max_grad_norm=settings.max_grad_norm * max(largest_reward / deviation / USUAL_ADVANTAGE, 1),
    )


def explained_variance(samples: Samples) -> float:
    """Return the fraction of the variance of the returns that the values account for, or NaN if there is none."""
    # In an LSTM's batch, a rejected step has its own value as its return, and would count as a perfect prediction.
    is_counted = samples.chosen | (samples.returns != samples.values)
    total = moments_of(samples.returns, is_counted).variance.item()
    left = moments_of(samples.returns - samples.values, is_counted).variance.item()
    return 1 - left / total if total else np.nan


def sequences_per_minibatch(minibatch_size: int, sequence_length: int) -> int:
    return max(round(minibatch_size / sequence_length), 1)


def epoch_counts(samples: Any, sequence_length: int, size: Any) -> tuple[Any, Any]:
    """Return the number of sequences in an epoch, and of its minibatches of about `size` sequences.

    A remainder of less than half a minibatch joins the others, or a few samples would get a whole Adam step.
    `samples` and `size` may be integers, arrays or tensors.
    """
    sequences = (samples + sequence_length - 1) // sequence_length
    minibatches = (2 * sequences + size) // (2 * size)
    # There is at least one minibatch. Unlike max(), this sum works on all three types.
    return sequences, minibatches + (minibatches == 0)


def shuffled_minibatches(
    samples: int, epochs: int, size: int, rng: np.random.Generator, sequence_length: int = 1
) -> tuple[Indices, Indices]:
    """Return a Batch's `order` and `bounds`. Every epoch uses every sample, and sequences stay together."""
    size = sequences_per_minibatch(size, sequence_length)
    sequences, minibatches = epoch_counts(samples, sequence_length, size)
    starts = range(0, minibatches * size, size)
    bounds = np.array([*(epoch * sequences + start for epoch in range(epochs) for start in starts), epochs * sequences])
    order = np.empty(epochs * sequences, np.int64)
    _shuffle(rng.random((epochs, sequences)), order)
    if sequence_length > 1:
        # The last sequence may wrap around to the first samples.
        order = (sequence_length * order[:, None] + np.arange(sequence_length)).ravel() % samples
    return order, bounds * sequence_length


@kernel
def _copy_samples(source: Samples, indices: Indices, target: Samples, start: int) -> None:
    for n in range(len(indices)):
        at, to = indices[n], start + n
        for i in range(source.features.shape[1]):
            target.features[to, i] = source.features[at, i]
        for i in range(source.actions.shape[1]):
            target.actions[to, i] = source.actions[at, i]
        for i in range(source.masks.shape[1]):
            target.masks[to, i] = source.masks[at, i]
        target.chosen[to], target.log_probs[to] = source.chosen[at], source.log_probs[at]
        target.values[to], target.returns[to] = source.values[at], source.returns[at]
        target.advantages[to] = source.advantages[at]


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
