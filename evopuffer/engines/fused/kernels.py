"""The fused engine's entry points: inference for the population, and one member's whole update."""

import math

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.fused import losses, mlp, simd
from evopuffer.engines.fused.losses import Indices, Means
from evopuffer.engines.fused.mlp import CHUNK, Table
from evopuffer.engines.protocol import ADAM_EPSILON, BETA_1, BETA_2, NORM_EPSILON, Samples, Settings
from evopuffer.jit import kernel, routine
from evopuffer.policy.network import Floats

# The rows of a member's state.
WEIGHTS, FIRST_MOMENT, SECOND_MOMENT, FIRST_CORRECTION, SECOND_CORRECTION = range(5)

# Moments of a dead unit decay into denormal numbers, which many processors handle a hundred times slower.
_NEGLIGIBLE = 1e-30


@kernel
def infer(states: Floats, tables: Table, depths: NDArray[np.int64], features: Floats, outputs: Floats) -> None:
    """Member p's MLP `tables[p, : depths[p]]` on `features[p]`, into the first columns of `outputs[p]`."""
    rows, count = 0, features.shape[1]
    for p in range(len(states)):
        rows = max(rows, mlp.unit_count(tables[p, : depths[p]]))
    sheet, stride = mlp.new_sheet(rows, count)
    for p in range(len(states)):
        layers = tables[p, : depths[p]]
        for first in range(0, count, CHUNK):
            size = min(CHUNK, count - first)
            for i in range(features.shape[2]):
                for j in range(size):
                    sheet[i * stride + j] = features[p, first + j, i]
            mlp.forward(states[p, WEIGHTS], layers, sheet, stride, mlp.padded(size))
            top = mlp.output_row(layers)
            for i in range(layers[-1, mlp.OUTPUTS]):
                for j in range(size):
                    outputs[p, first + j, i] = sheet[(top + i) * stride + j]


@kernel
def update(
    state: Floats,
    size: int,
    actor: Table,
    critic: Table,
    starts: Indices,
    is_squashed: NDArray[np.bool_],
    samples: Samples,
    order: Indices,
    bounds: Indices,
    settings: Settings,
    totals: Means,
) -> tuple[int, bool]:
    """Train on every minibatch. Returns the steps taken and whether the member diverged."""
    weights, gradient, means = state[WEIGHTS], np.empty(size, np.float32), np.empty(len(totals))
    sheet, stride = mlp.new_sheet(2 * max(mlp.unit_count(actor), mlp.unit_count(critic)), len(order))
    # A Gaussian head's log deviations are the last of the weights.
    tail = size - len(is_squashed)
    head = losses.HeadState(starts, is_squashed, weights[tail:size], gradient[tail:])
    for step in range(len(bounds) - 1):
        gradient[:], means[:] = 0.0, 0.0
        share = 1.0 / (bounds[step + 1] - bounds[step])
        for first in range(bounds[step], bounds[step + 1], CHUNK):
            chunk = order[first : min(first + CHUNK, bounds[step + 1])]
            columns = _gather(samples.features, chunk, sheet, stride)

            outputs, slopes = _forward(weights, actor, sheet, stride, columns)
            losses.policy_loss(outputs, slopes, head, samples, chunk, share, settings, means)
            mlp.backward(weights, gradient, actor, sheet, stride, columns)

            outputs, slopes = _forward(weights, critic, sheet, stride, columns)
            losses.value_loss(outputs, slopes, samples, chunk, share, settings, means)
            mlp.backward(weights, gradient, critic, sheet, stride, columns)

        norm = _norm(gradient)
        if not math.isfinite(norm):
            return step, True
        if means[losses.APPROX_KL] > settings.target_kl:
            return step, False
        _adam(state, gradient, min(settings.max_grad_norm / (norm + NORM_EPSILON), 1.0), settings.learning_rate)
        means[losses.GRADIENT_NORM] = norm
        for i in range(len(totals)):
            totals[i] += means[i]
    return len(bounds) - 1, False


@routine
def _gather(features: Floats, chunk: Indices, sheet: Floats, stride: int) -> int:
    """Put samples on the sheet as columns, and return how many columns that makes with padding."""
    columns = mlp.padded(len(chunk))
    for j in range(columns):
        sample = chunk[min(j, len(chunk) - 1)]
        for i in range(features.shape[1]):
            sheet[i * stride + j] = features[sample, i]
    return columns


@routine
def _forward(weights: Floats, layers: Table, sheet: Floats, stride: int, columns: int) -> tuple[Floats, Floats]:
    """The outputs, and the place for their gradient: zeroed, so that padding columns teach nothing."""
    mlp.forward(weights, layers, sheet, stride, columns)
    top, count = mlp.output_row(layers), mlp.unit_count(layers)
    slopes = sheet[(count + top) * stride : 2 * count * stride]
    slopes[:] = 0.0
    return sheet[top * stride : count * stride].reshape(-1, stride), slopes.reshape(-1, stride)


@routine
def _norm(gradient: Floats) -> float:
    whole, squares = len(gradient) // simd.LANES * simd.LANES, simd.constant(0.0)
    for at in range(0, whole, simd.LANES):
        squares = simd.multiply_add(simd.load(gradient, at), simd.load(gradient, at), squares)
    total = simd.total(squares)
    for at in range(whole, len(gradient)):
        total += gradient[at] * gradient[at]
    return math.sqrt(total)


@routine
def _adam(state: Floats, gradient: Floats, scale: float, learning_rate: float) -> None:
    """Kingma and Ba (2015), algorithm 1. Every constant is float32, or the loops would run in float64."""
    one, zero, negligible = np.float32(1), np.float32(0), np.float32(_NEGLIGIBLE)
    factor, rate, epsilon = np.float32(scale), np.float32(learning_rate), np.float32(ADAM_EPSILON)
    blend_1, blend_2 = np.float32(1 - BETA_1), np.float32(1 - BETA_2)
    weights, first, second = state[WEIGHTS], state[FIRST_MOMENT], state[SECOND_MOMENT]
    first_correction, second_correction = state[FIRST_CORRECTION], state[SECOND_CORRECTION]
    for i in range(len(gradient)):
        g = factor * gradient[i]
        m, v = first[i] + blend_1 * (g - first[i]), second[i] + blend_2 * (g * g - second[i])
        first[i], second[i] = (m if abs(m) > negligible else zero), (v if v > negligible else zero)
    for i in range(len(gradient)):
        first_correction[i] += blend_1 * (one - first_correction[i])
        second_correction[i] += blend_2 * (one - second_correction[i])
    for i in range(len(gradient)):
        spread = math.sqrt(second[i] / second_correction[i]) + epsilon
        weights[i] -= rate * first[i] / (first_correction[i] * spread)
