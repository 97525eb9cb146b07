"""The losses of engines/protocol.py with their gradients worked by hand.

`outputs` and `slopes` are [outputs, columns] views of a sheet; column j belongs to sample `chunk[j]`. Each
function fills `slopes` with the gradient of the minibatch's loss, of which a sample is the part `share`,
and adds the chunk's part of the minibatch's means to `means`, in the order of STATISTICS.
"""

import math

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.protocol import STATISTICS, Samples, Settings
from evopuffer.jit import routine
from evopuffer.policy.network import Floats
from evopuffer.rollout.acting import HALF_LOG_TWO_PI

Indices = NDArray[np.int64]
Means = NDArray[np.float64]

POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, GRADIENT_NORM = range(len(STATISTICS))


@routine
def categorical_loss(
    outputs: Floats, slopes: Floats, samples: Samples, chunk: Indices, share: float, settings: Settings, means: Means
) -> None:
    actions, old_log_probs, advantages = samples.actions, samples.log_probs, samples.advantages
    policy_loss = entropies = kl = clipped = 0.0
    for j in range(len(chunk)):
        top = outputs[0, j]
        for i in range(1, len(outputs)):
            top = max(top, outputs[i, j])
        total = expected = np.float32(0.0)
        for i in range(len(outputs)):
            slopes[i, j] = math.exp(outputs[i, j] - top)
            total += slopes[i, j]
            expected += slopes[i, j] * (outputs[i, j] - top)
        log_total, sample = np.log(total), chunk[j]
        entropy, action = log_total - expected / total, int(actions[sample, 0])
        log_ratio = outputs[action, j] - top - log_total - old_log_probs[sample]
        loss, slope, divergence, outside = _surrogate(log_ratio, advantages[sample], settings.clip_range)
        for i in range(len(outputs)):
            # d log_prob / d logit = [chosen] - p, and d entropy / d logit = -p * (log p + entropy).
            p, log_p = slopes[i, j] / total, outputs[i, j] - top - log_total
            slopes[i, j] = share * (slope * ((i == action) - p) + settings.entropy_coef * p * (log_p + entropy))
        policy_loss, entropies = policy_loss + loss, entropies + entropy
        kl, clipped = kl + divergence, clipped + outside
    _add_policy_means(means, share, policy_loss, entropies, kl, clipped)


@routine
def gaussian_loss(
    outputs: Floats,
    slopes: Floats,
    log_std: Floats,
    log_std_slopes: Floats,
    samples: Samples,
    chunk: Indices,
    share: float,
    settings: Settings,
    means: Means,
) -> None:
    actions, old_log_probs, advantages = samples.actions, samples.log_probs, samples.advantages
    precision, normalizer = np.empty(len(outputs), np.float32), 0.0
    for i in range(len(outputs)):
        precision[i] = math.exp(-log_std[i])
        normalizer += log_std[i] + HALF_LOG_TWO_PI
    policy_loss = kl = clipped = 0.0
    for j in range(len(chunk)):
        sample = chunk[j]
        log_ratio = -normalizer - old_log_probs[sample]
        for i in range(len(outputs)):
            slopes[i, j] = (actions[sample, i] - outputs[i, j]) * precision[i]
            log_ratio -= 0.5 * slopes[i, j] * slopes[i, j]
        loss, slope, divergence, outside = _surrogate(log_ratio, advantages[sample], settings.clip_range)
        for i in range(len(outputs)):
            # d log_prob / d mean = z / std, d log_prob / d log_std = z^2 - 1, d entropy / d log_std = 1.
            z = slopes[i, j]
            slopes[i, j] = share * slope * z * precision[i]
            log_std_slopes[i] += share * (slope * (z * z - 1) - settings.entropy_coef)
        policy_loss, kl, clipped = policy_loss + loss, kl + divergence, clipped + outside
    _add_policy_means(means, share, policy_loss, len(chunk) * (normalizer + 0.5 * len(outputs)), kl, clipped)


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


@routine
def _add_policy_means(means: Means, share: float, loss: float, entropy: float, kl: float, clipped: float) -> None:
    means[POLICY_LOSS] += share * loss
    means[ENTROPY] += share * entropy
    means[APPROX_KL] += share * kl
    means[CLIP_FRACTION] += share * clipped
