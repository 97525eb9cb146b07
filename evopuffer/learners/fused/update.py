"""The fused learner's kernel for one member's whole PPO update."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import inner_loop, int64, kernel, routine
from evopuffer.learners.fused import lstm, mlp, pairing, simd
from evopuffer.learners.fused.layout import CRITIC_MLP_START, CRITIC_START, LOG_STD_START, SIZE
from evopuffer.learners.fused.losses import (
    APPROX_KL,
    CLIP_FRACTION,
    ENTROPY,
    GRADIENT_NORM,
    HeadState,
    Means,
    policy_loss,
    value_loss,
)
from evopuffer.learners.fused.mlp import CHUNK, Table
from evopuffer.learners.fused.products import aligned_zeros
from evopuffer.networks.spec import Floats
from evopuffer.ppo.objective import ADAM_EPSILON, BETA_1, BETA_2, NORM_EPSILON, Indices, Samples, Settings

# These index a member's `weights_and_moments`. The corrections are Adam's bias corrections.
WEIGHTS, FIRST_MOMENT, SECOND_MOMENT, FIRST_CORRECTION, SECOND_CORRECTION = range(5)
ACTOR, CRITIC = range(2)

# A dead unit's Adam moments decay into denormal numbers, which many processors handle a hundred times slower.
_NEGLIGIBLE = 1e-30


@kernel
def update(
    network: Any,
    samples: Samples,
    order: Indices,
    bounds: Indices,
    settings: Settings,
    sequences: Any,
    parts: tuple[int, int],
    locks: pairing.Locks,
    exchanged: NDArray[np.float64],
    totals: Means,
) -> tuple[int, bool]:
    """Train on every minibatch, and return the number of gradient steps and whether the member diverged.

    `parts` are the first and the last of ACTOR and CRITIC to train. With `locks`, another thread trains the other one,
    and both write each step's squared gradient norm and KL into `exchanged`, as [even or odd step, part, 2].
    `sequences` is None without an LSTM, and Numba then compiles none of its code.
    """
    weights_and_moments, spans, actor, critic, trunk, starts, is_squashed, limits = network
    weights, gradient, means = weights_and_moments[WEIGHTS], aligned_zeros(spans[SIZE]), np.empty(len(totals))
    log_std = slice(spans[LOG_STD_START], spans[LOG_STD_START] + len(is_squashed))
    head = HeadState(starts, is_squashed, limits, weights[log_std], gradient[log_std])
    start, end = _span(spans, parts[0], parts[1])
    critic_only = trunk[lstm.CRITIC_ONLY_INPUTS]
    chunk_size = CHUNK
    if sequences is not None:
        stored, uses_stored, length = sequences
        chunk_size = max(CHUNK // length, 1) * length
        tape = lstm.new_tape(trunk, chunk_size)
    workspace, stride = mlp.new_workspace(
        2 * max(mlp.unit_count(actor), mlp.unit_count(critic)), min(len(order), chunk_size)
    )
    # The critic alone leaves a shared layer as it is.
    skipped = int(parts[0] == CRITIC and critic[0, mlp.WEIGHT_START] < spans[CRITIC_START])
    for step in range(len(bounds) - 1):
        gradient[start:end], means[:] = 0.0, 0.0
        sample_weight = 1.0 / (bounds[step + 1] - bounds[step])
        for first in range(bounds[step], bounds[step + 1], chunk_size):
            chunk = order[first : min(first + chunk_size, bounds[step + 1])]
            columns = _gather(samples.features, chunk, actor[0, mlp.OUTPUT_ROW], critic_only, workspace, stride)
            for part in range(parts[0], parts[1] + 1):
                layers = critic if part == CRITIC else actor
                if sequences is not None:
                    at, inputs = trunk[lstm.ACTOR_START + part], actor[0, mlp.INPUT_ROW]
                    is_shared = stored.shape[1] == 1
                    if part == parts[0] or not is_shared:
                        copy = part * (not is_shared)
                        lstm.forward(
                            weights, at, trunk, tape, samples.features, stored, copy, uses_stored, chunk, length
                        )
                    lstm.copy_outputs(tape, trunk, len(chunk), length, workspace, inputs * stride, stride)
                outputs, gradients = _mlp_forward(weights, layers, workspace, stride, columns)
                if part == CRITIC:
                    value_loss(outputs, gradients, samples, chunk, sample_weight, settings, means)
                else:
                    policy_loss(outputs, gradients, head, samples, chunk, sample_weight, settings, means)
                mlp.backward(weights, gradient, layers[skipped:], workspace, stride, columns, trunk[lstm.UNITS] > 0)
                if sequences is not None:
                    inputs += mlp.unit_count(layers)
                    lstm.add_output_gradients(tape, trunk, len(chunk), length, workspace, inputs * stride, stride)
                    if not is_shared or part > parts[0]:
                        lstm.backward(weights, gradient, at, trunk, tape, uses_stored, chunk, length)

        _average_over_chosen(means, samples.chosen, order[bounds[step] : bounds[step + 1]])
        norm, has_stepped = _optimizer_step(
            weights_and_moments, gradient, spans, parts, means[APPROX_KL], settings, locks, exchanged, step
        )
        if not has_stepped:
            return step, not math.isfinite(norm)
        means[GRADIENT_NORM] = norm if parts[1] == CRITIC else 0.0
        for i in range(len(totals)):
            totals[i] += means[i]
    return len(bounds) - 1, False


@inner_loop
def _average_over_chosen(means: Means, is_chosen: NDArray[np.bool_], minibatch: Indices) -> None:
    """Turn the policy's statistics from means over a minibatch into means over the samples whose action it chose."""
    chosen = 0
    for sample in minibatch:
        chosen += is_chosen[sample]
    for i in (ENTROPY, APPROX_KL, CLIP_FRACTION):
        means[i] *= len(minibatch) / max(chosen, 1)


@inner_loop
def _optimizer_step(
    weights_and_moments: Any,
    gradient: Floats,
    spans: Indices,
    parts: tuple[int, int],
    kl: float,
    settings: Settings,
    locks: pairing.Locks,
    exchanged: NDArray[np.float64],
    step: int,
) -> tuple[float, bool]:
    """Clip the gradient and take Adam's step. Return the gradient's norm, and whether the step was taken.

    It is not if the norm is not finite, or if the actor's KL exceeds `target_kl`.
    """
    sums = exchanged[step % 2]
    for part in range(parts[0], parts[1] + 1):
        start, end = _span(spans, part, part)
        sums[part, 0], sums[part, 1] = _sum_of_squares(gradient, start, end), kl
    if len(locks):
        pairing.barrier(locks, parts[0], step)
    norm = math.sqrt(sums[ACTOR, 0] + sums[CRITIC, 0])
    if not math.isfinite(norm) or sums[ACTOR, 1] > settings.target_kl:
        return norm, False
    scale = min(settings.max_grad_norm / (norm + NORM_EPSILON), 1.0)
    start, end = _span(spans, parts[0], parts[1])
    middle = min(spans[CRITIC_MLP_START], end)
    _adam_step(weights_and_moments, gradient, start, middle, scale, settings.learning_rate)
    _adam_step(weights_and_moments, gradient, middle, end, scale, settings.learning_rate * settings.critic_lr_scale)
    return norm, True


@inner_loop
def _span(spans: Indices, first_part: int, last_part: int) -> tuple[int, int]:
    """Return where the weights of these parts start and end."""
    edges = (int64(0), spans[CRITIC_START], spans[SIZE])
    return edges[first_part], edges[last_part + 1]


@inner_loop
def _gather(features: Floats, chunk: Indices, input_rows: int, critic_only: int, workspace: Floats, stride: int) -> int:
    """Copy samples into the workspace as columns, and return the number of columns, padding included."""
    columns, size = mlp.padded(len(chunk)), features.shape[1]
    # Only with a trunk do more rows than the features come before the first layer's outputs.
    repeated = critic_only if input_rows > size else 0
    for j in range(columns):
        sample = chunk[min(j, len(chunk) - 1)]
        for i in range(size):
            workspace[i * stride + j] = features[sample, i]
        for i in range(repeated):
            workspace[(size + i) * stride + j] = features[sample, i]
    return columns


@routine
def _mlp_forward(weights: Floats, layers: Table, workspace: Floats, stride: int, columns: int) -> tuple[Floats, Floats]:
    """Return the MLP's outputs and a buffer for their gradients, zeroed so that padding columns have no effect."""
    mlp.forward(weights, layers, workspace, stride, columns)
    output_row, units = layers[-1, mlp.OUTPUT_ROW], mlp.unit_count(layers)
    gradients = workspace[(units + output_row) * stride : 2 * units * stride]
    gradients[:] = 0.0
    return workspace[output_row * stride : units * stride].reshape(-1, stride), gradients.reshape(-1, stride)


@inner_loop
def _sum_of_squares(gradient: Floats, start: int, end: int) -> float:
    """The range is of whole cache lines."""
    squares = simd.constant(0.0)
    for at in range(start, end, simd.LANES):
        squares = simd.multiply_add(simd.load(gradient, at), simd.load(gradient, at), squares)
    return simd.total(squares)


@inner_loop
def _adam_step(
    weights_and_moments: Any, gradient: Floats, start: int, end: int, scale: float, learning_rate: float
) -> None:
    """Apply algorithm 1 of Kingma and Ba (2015) to a range of the weights, which is of whole cache lines."""
    one, negligible = simd.constant(1.0), simd.constant(_NEGLIGIBLE)
    blend_1, blend_2 = simd.constant(1 - BETA_1), simd.constant(1 - BETA_2)
    for at in range(start, end, simd.LANES):
        scaled = simd.multiply(simd.load(gradient, at), simd.constant(scale))
        first = _blend(weights_and_moments[FIRST_MOMENT], at, scaled, blend_1, negligible)
        second = _blend(weights_and_moments[SECOND_MOMENT], at, simd.multiply(scaled, scaled), blend_2, negligible)
        first_correction = _blend(weights_and_moments[FIRST_CORRECTION], at, one, blend_1, negligible)
        second_correction = _blend(weights_and_moments[SECOND_CORRECTION], at, one, blend_2, negligible)
        deviation = simd.add(simd.square_root(simd.divide(second, second_correction)), simd.constant(ADAM_EPSILON))
        direction = simd.divide(first, simd.multiply(first_correction, deviation))
        weights = simd.multiply_add(
            direction, simd.constant(-learning_rate), simd.load(weights_and_moments[WEIGHTS], at)
        )
        simd.store(weights_and_moments[WEIGHTS], at, weights)


@inner_loop
def _blend(averages: Floats, at: int, value: Any, fraction: Any, negligible: Any) -> Any:
    old = simd.load(averages, at)
    new = simd.unless_smaller(simd.multiply_add(simd.subtract(value, old), fraction, old), negligible)
    simd.store(averages, at, new)
    return new
