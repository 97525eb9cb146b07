"""The losses of engines/protocol.py with their gradients worked by hand.

`outputs` and `slopes` are [outputs, columns] views of a sheet; column j belongs to sample `chunk[j]`. Each
function fills `slopes` with the gradient of the minibatch's loss, of which a sample is the part `share`,
and adds the chunk's part of the minibatch's means to `means`, in the order of STATISTICS.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.protocol import RULED_OUT, STATISTICS, Samples, Settings
from evopuffer.jit import routine
from evopuffer.policy.network import Floats
from evopuffer.rollout.acting import HALF_LOG_TWO_PI, log_tanh_slope

Indices = NDArray[np.int64]
Means = NDArray[np.float64]

POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, GRADIENT_NORM = range(len(STATISTICS))


class HeadState(NamedTuple):
    """A Head's layout, with a member's log deviations and the place for their gradient."""

    starts: Indices
    is_squashed: NDArray[np.bool_]
    log_std: Floats
    log_std_slopes: Floats


@routine
def policy_loss(
    outputs: Floats,
    slopes: Floats,
    head: HeadState,
    samples: Samples,
    chunk: Indices,
    share: float,
    settings: Settings,
    means: Means,
) -> None:
    """In three passes, since a sample's slope in each part of the head depends on its log-probability in all."""
    parts = len(head.starts) - 1
    log_probs, entropies = np.zeros(len(chunk)), np.zeros((parts + 1, len(chunk)), np.float32)
    for part in range(parts):
        _measure_categorical(outputs, slopes, head.starts, part, samples, chunk, log_probs, entropies)
    _measure_gaussian(outputs, slopes, head, samples, chunk, log_probs, entropies)

    # For each sample, the loss's slope in its log-probability and in its entropy.
    pulls = np.zeros((2, len(chunk)), np.float32)
    chosen, old_log_probs, advantages = samples.chosen, samples.log_probs, samples.advantages
    losses = entropy = kl = clipped = 0.0
    for j in range(len(chunk)):
        if chosen[chunk[j]]:
            log_ratio = log_probs[j] - old_log_probs[chunk[j]]
            loss, slope, divergence, outside = _surrogate(log_ratio, advantages[chunk[j]], settings.clip_range)
            pulls[0, j], pulls[1, j] = share * slope, -share * settings.entropy_coef
            losses, kl, clipped = losses + loss, kl + divergence, clipped + outside
            for part in range(parts + 1):
                entropy += entropies[part, j]
    means[POLICY_LOSS] += share * losses
    means[ENTROPY] += share * entropy
    means[APPROX_KL] += share * kl
    means[CLIP_FRACTION] += share * clipped

    for part in range(parts):
        _pull_categorical(outputs, slopes, head.starts, part, samples, chunk, pulls, entropies)
    _pull_gaussian(slopes, head, samples, chunk, pulls)


@routine
def _measure_categorical(
    outputs: Floats,
    slopes: Floats,
    starts: Indices,
    part: int,
    samples: Samples,
    chunk: Indices,
    log_probs: Means,
    entropies: Floats,
) -> None:
    """Leaves each action's probability in `slopes` and its logarithm in `outputs`."""
    first, end, actions, masks = starts[part], starts[part + 1], samples.actions, samples.masks
    for j in range(len(chunk) if masks.shape[1] else 0):
        for i in range(first, end):
            if not masks[chunk[j], i]:
                outputs[i, j] = RULED_OUT
    for j in range(len(chunk)):
        top = outputs[first, j]
        for i in range(first + 1, end):
            top = max(top, outputs[i, j])
        total = entropy = np.float32(0.0)
        for i in range(first, end):
            slopes[i, j] = math.exp(outputs[i, j] - top)
            total += slopes[i, j]
        log_total = np.log(total)
        for i in range(first, end):
            slopes[i, j], outputs[i, j] = slopes[i, j] / total, outputs[i, j] - top - log_total
            entropy -= slopes[i, j] * outputs[i, j]
        log_probs[j] += outputs[first + int(actions[chunk[j], part]), j]
        entropies[part, j] = entropy


@routine
def _pull_categorical(
    outputs: Floats,
    slopes: Floats,
    starts: Indices,
    part: int,
    samples: Samples,
    chunk: Indices,
    pulls: Floats,
    entropies: Floats,
) -> None:
    """d log_prob / d logit = [chosen] - p, and d entropy / d logit = -p * (log p + entropy)."""
    for i in range(starts[part], starts[part + 1]):
        for j in range(len(chunk)):
            slopes[i, j] *= -pulls[0, j] - pulls[1, j] * (outputs[i, j] + entropies[part, j])
    actions = samples.actions
    for j in range(len(chunk)):
        slopes[starts[part] + int(actions[chunk[j], part]), j] += pulls[0, j]


@routine
def _measure_gaussian(
    outputs: Floats,
    slopes: Floats,
    head: HeadState,
    samples: Samples,
    chunk: Indices,
    log_probs: Means,
    entropies: Floats,
) -> None:
    """Leaves z = (action - mean) / std in `slopes`."""
    parts, actions = len(head.starts) - 1, samples.actions
    for i in range(len(head.log_std)):
        row, is_squashed = head.starts[-1] + i, head.is_squashed[i]
        precision, normalizer = math.exp(-head.log_std[i]), head.log_std[i] + HALF_LOG_TWO_PI
        for j in range(len(chunk)):
            action = actions[chunk[j], parts + i]
            slopes[row, j] = z = (action - outputs[row, j]) * precision
            spread = normalizer + log_tanh_slope(action) if is_squashed else normalizer
            log_probs[j] -= 0.5 * z * z + spread
            entropies[parts, j] += 0.5 + spread


@routine
def _pull_gaussian(slopes: Floats, head: HeadState, samples: Samples, chunk: Indices, pulls: Floats) -> None:
    """d log_prob / d mean = z / std, d log_prob / d log_std = z^2 - 1, and d entropy / d log_std = 1.

    Squashing adds to the entropy's slopes: -2 tanh(action) in the mean, and std * z times that in log_std.
    """
    parts, actions = len(head.starts) - 1, samples.actions
    for i in range(len(head.log_std)):
        row, is_squashed, std = head.starts[-1] + i, head.is_squashed[i], math.exp(head.log_std[i])
        in_log_std = 0.0
        for j in range(len(chunk)):
            z, bend = slopes[row, j], -2 * math.tanh(actions[chunk[j], parts + i]) if is_squashed else 0.0
            slopes[row, j] = pulls[0, j] * z / std + pulls[1, j] * bend
            in_log_std += pulls[0, j] * (z * z - 1) + pulls[1, j] * (1 + bend * std * z)
        head.log_std_slopes[i] += in_log_std


@routine
def value_loss(
    outputs: Floats, slopes: Floats, samples: Samples, chunk: Indices, share: float, settings: Settings, means: Means
) -> None:
    old_values, returns, limit = samples.values, samples.returns, settings.value_clip_range
    squares = 0.0
    for j in range(len(chunk)):
        error, moved = outputs[0, j] - returns[chunk[j]], outputs[0, j] - old_values[chunk[j]]
        square = error * error
        slopes[0, j] = share * settings.value_coef * error
        if abs(moved) > limit:
            clipped_error = old_values[chunk[j]] + math.copysign(limit, moved) - returns[chunk[j]]
            if clipped_error * clipped_error > square:
                square, slopes[0, j] = clipped_error * clipped_error, 0.0
        squares += square
    means[VALUE_LOSS] += 0.5 * share * squares


@routine
def _surrogate(log_ratio: float, advantage: float, clip_range: float) -> tuple[float, float, float, bool]:
    """A sample's policy loss, its slope in the log-probability, its KL estimate, and whether it is outside."""
    ratio = np.float64(math.exp(log_ratio))
    bounded = min(max(ratio, 1 - clip_range), 1 + clip_range)
    if bounded * advantage < ratio * advantage:
        return -bounded * advantage, 0.0, ratio - 1 - log_ratio, True
    return -ratio * advantage, -ratio * advantage, ratio - 1 - log_ratio, bounded != ratio
