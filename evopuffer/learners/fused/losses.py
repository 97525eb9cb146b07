"""The losses of ppo/objective.py for the fused engine, with their gradients derived by hand.

`outputs` and `gradients` are [outputs, columns] views of the workspace, and column j belongs to sample `chunk[j]`. Each
loss function writes the gradient of the minibatch's loss to `gradients`, and adds the chunk's contribution to `means`,
which is in the order of STATISTICS. `sample_weight` is one over the minibatch size.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import inner_loop, routine
from evopuffer.networks.spec import Floats
from evopuffer.ppo.objective import (
    HALF_LOG_TWO_PI,
    MASKED_LOGIT,
    STATISTICS,
    Indices,
    Samples,
    Settings,
    log_tanh_derivative,
)

Means = NDArray[np.float64]

POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, GRADIENT_NORM = range(len(STATISTICS))


class HeadState(NamedTuple):
    """The layout of the action head, with a member's log standard deviations and a buffer for their gradient."""

    starts: Indices
    is_squashed: NDArray[np.bool_]
    limits: Floats
    log_std: Floats
    log_std_gradient: Floats


@routine
def policy_loss(
    outputs: Floats,
    gradients: Floats,
    head: HeadState,
    samples: Samples,
    chunk: Indices,
    sample_weight: float,
    settings: Settings,
    means: Means,
) -> None:
    """Run the whole head forward before any backward pass, since the ratio depends on every part of the action."""
    parts = len(head.starts) - 1
    log_probs, entropies = np.zeros(len(chunk)), np.zeros((parts + 1, len(chunk)), np.float32)
    for part in range(parts):
        _categorical_forward(outputs, gradients, head.starts, part, samples, chunk, log_probs, entropies)
    _gaussian_forward(outputs, gradients, head, samples, chunk, log_probs, entropies)

    # The rows hold the gradient of the loss with respect to each sample's log-probability and its entropy.
    upstream = np.zeros((2, len(chunk)), np.float32)
    chosen, old_log_probs, advantages = samples.chosen, samples.log_probs, samples.advantages
    losses = entropy = kl = clipped = 0.0
    for j in range(len(chunk)):
        if chosen[chunk[j]]:
            log_ratio = log_probs[j] - old_log_probs[chunk[j]]
            loss, gradient, sample_kl, is_clipped = _surrogate(log_ratio, advantages[chunk[j]], settings.clip_range)
            upstream[0, j], upstream[1, j] = sample_weight * gradient, -sample_weight * settings.entropy_coef
            losses, kl, clipped = losses + loss, kl + sample_kl, clipped + is_clipped
            for part in range(parts + 1):
                entropy += entropies[part, j]
    means[POLICY_LOSS] += sample_weight * losses
    means[ENTROPY] += sample_weight * entropy
    means[APPROX_KL] += sample_weight * kl
    means[CLIP_FRACTION] += sample_weight * clipped

    for part in range(parts):
        _categorical_backward(outputs, gradients, head.starts, part, samples, chunk, upstream, entropies)
    _gaussian_backward(gradients, head, samples, chunk, upstream)
    _bound_backward(outputs, gradients, head, samples, chunk, sample_weight * settings.bound_coef)


@inner_loop
def value_loss(
    outputs: Floats,
    gradients: Floats,
    samples: Samples,
    chunk: Indices,
    sample_weight: float,
    settings: Settings,
    means: Means,
) -> None:
    old_values, returns, clip_range = samples.values, samples.returns, settings.value_clip_range
    squares = 0.0
    for j in range(len(chunk)):
        error, value_change = outputs[0, j] - returns[chunk[j]], outputs[0, j] - old_values[chunk[j]]
        square = error * error
        gradients[0, j] = sample_weight * settings.value_coef * error
        if abs(value_change) > clip_range:
            clipped_error = old_values[chunk[j]] + math.copysign(clip_range, value_change) - returns[chunk[j]]
            if clipped_error * clipped_error > square:
                square, gradients[0, j] = clipped_error * clipped_error, 0.0
        squares += square
    means[VALUE_LOSS] += 0.5 * sample_weight * squares


@inner_loop
def _categorical_forward(
    outputs: Floats,
    gradients: Floats,
    starts: Indices,
    part: int,
    samples: Samples,
    chunk: Indices,
    log_probs: Means,
    entropies: Floats,
) -> None:
    """Compute log-probabilities and entropies. Leave each probability in `gradients` and its log in `outputs`."""
    first, end = starts[part], starts[part + 1]
    actions, masks = samples.actions, samples.masks
    for j in range(len(chunk) if masks.shape[1] else 0):
        for i in range(first, end):
            if not masks[chunk[j], i]:
                outputs[i, j] = MASKED_LOGIT
    for j in range(len(chunk)):
        max_logit = outputs[first, j]
        for i in range(first + 1, end):
            max_logit = max(max_logit, outputs[i, j])
        total = entropy = np.float32(0.0)
        for i in range(first, end):
            gradients[i, j] = math.exp(outputs[i, j] - max_logit)
            total += gradients[i, j]
        log_total = np.log(total)
        for i in range(first, end):
            gradients[i, j], outputs[i, j] = gradients[i, j] / total, outputs[i, j] - max_logit - log_total
            entropy -= gradients[i, j] * outputs[i, j]
        log_probs[j] += outputs[first + int(actions[chunk[j], part]), j]
        entropies[part, j] = entropy


@inner_loop
def _categorical_backward(
    outputs: Floats,
    gradients: Floats,
    starts: Indices,
    part: int,
    samples: Samples,
    chunk: Indices,
    upstream: Floats,
    entropies: Floats,
) -> None:
    """Apply d log_prob / d logit = one_hot(action) - p, and d entropy / d logit = -p * (log p + entropy)."""
    for i in range(starts[part], starts[part + 1]):
        for j in range(len(chunk)):
            gradients[i, j] *= -upstream[0, j] - upstream[1, j] * (outputs[i, j] + entropies[part, j])
    actions = samples.actions
    for j in range(len(chunk)):
        gradients[starts[part] + int(actions[chunk[j], part]), j] += upstream[0, j]


@inner_loop
def _gaussian_forward(
    outputs: Floats,
    gradients: Floats,
    head: HeadState,
    samples: Samples,
    chunk: Indices,
    log_probs: Means,
    entropies: Floats,
) -> None:
    """Compute log-probabilities and entropies. Leave z = (action - mean) / std in `gradients`."""
    parts, actions = len(head.starts) - 1, samples.actions
    for i in range(len(head.log_std)):
        row, is_squashed = head.starts[-1] + i, head.is_squashed[i]
        inverse_std, normalizer = math.exp(-head.log_std[i]), head.log_std[i] + HALF_LOG_TWO_PI
        for j in range(len(chunk)):
            action = actions[chunk[j], parts + i]
            gradients[row, j] = z = (action - outputs[row, j]) * inverse_std
            log_scale = normalizer + log_tanh_derivative(action) if is_squashed else normalizer
            log_probs[j] -= 0.5 * z * z + log_scale
            entropies[parts, j] += 0.5 + log_scale


@inner_loop
def _gaussian_backward(gradients: Floats, head: HeadState, samples: Samples, chunk: Indices, upstream: Floats) -> None:
    """Apply d log_prob / d mean = z / std, d log_prob / d log_std = z^2 - 1, and d entropy / d log_std = 1.

    Squashing adds -2 tanh(action) to d entropy / d mean, and std * z times that to d entropy / d log_std.
    """
    parts, actions = len(head.starts) - 1, samples.actions
    for i in range(len(head.log_std)):
        row, is_squashed, std = head.starts[-1] + i, head.is_squashed[i], math.exp(head.log_std[i])
        log_std_gradient = 0.0
        for j in range(len(chunk)):
            z = gradients[row, j]
            squash_gradient = -2 * math.tanh(actions[chunk[j], parts + i]) if is_squashed else 0.0
            gradients[row, j] = upstream[0, j] * z / std + upstream[1, j] * squash_gradient
            log_std_gradient += upstream[0, j] * (z * z - 1) + upstream[1, j] * (1 + squash_gradient * std * z)
        head.log_std_gradient[i] += log_std_gradient


@inner_loop
def _bound_backward(
    outputs: Floats, gradients: Floats, head: HeadState, samples: Samples, chunk: Indices, weight: float
) -> None:
    """Apply d bound loss / d mean = 1 / std above the upper bound plus std, and the opposite below the lower one."""
    for i in range(len(head.log_std)):
        row, std = head.starts[-1] + i, math.exp(head.log_std[i])
        low, high = head.limits[0, i] - std, head.limits[1, i] + std
        for j in range(len(chunk)):
            if not low <= outputs[row, j] <= high and samples.chosen[chunk[j]]:
                gradients[row, j] += weight / std if outputs[row, j] > high else -weight / std


@inner_loop
def _surrogate(log_ratio: float, advantage: float, clip_range: float) -> tuple[float, float, float, bool]:
    """Return a sample's policy loss, d loss / d log_prob, its KL estimate, and whether its ratio was clipped."""
    ratio = np.float64(math.exp(log_ratio))
    clipped_ratio = min(max(ratio, 1 - clip_range), 1 + clip_range)
    if clipped_ratio * advantage < ratio * advantage:
        return -clipped_ratio * advantage, 0.0, ratio - 1 - log_ratio, True
    return -ratio * advantage, -ratio * advantage, ratio - 1 - log_ratio, clipped_ratio != ratio
