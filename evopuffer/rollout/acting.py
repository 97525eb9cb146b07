"""The two ends of a step: observations to an engine's features, and its outputs to actions.

`row_map` is [P, n]: policy p serves the rows `row_map[p]`. Both engines share this code, and with it
every random draw.
"""

import math

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel, routine
from evopuffer.sources.batch import Rows

Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
LOG_FOUR = math.log(4)


@kernel
def gather_features(row_map: Rows, observations: Floats, shift: Floats, scale: Floats, limit: Floats) -> Floats:
    """Each policy's rows through its own Scaler, as [P, n, features]."""
    features = np.empty((row_map.shape[0], row_map.shape[1], shift.shape[1]), np.float32)
    for p in range(row_map.shape[0]):
        for n in range(row_map.shape[1]):
            for i in range(shift.shape[1]):
                scaled = (observations[row_map[p, n], i] - shift[p, i]) * scale[p, i]
                features[p, n, i] = min(max(scaled, -limit[p]), limit[p])
    return features


@kernel
def choose(
    row_map: Rows,
    outputs: Floats,
    starts: NDArray[np.int64],
    is_squashed: Flags,
    masks: Flags,
    noise: Floats,
    greedy: bool,
    actions: Floats,
    log_probs: Floats,
) -> None:
    """Raw actions of the Head with these `starts` and `is_squashed`. `masks` has no columns if nothing is masked.

    A categorical is sampled by inverting its distribution function at its noise, which is uniform on [0, 1).
    """
    weights, parts, masked = np.empty(starts[-1]), len(starts) - 1, masks.shape[1] > 0
    for p in range(row_map.shape[0]):
        for n in range(row_map.shape[1]):
            row, log_prob = row_map[p, n], 0.0
            for part in range(parts):
                best = -1
                for i in range(starts[part], starts[part + 1]):
                    if (not masked or masks[row, i]) and (best < 0 or outputs[p, n, i] > outputs[p, n, best]):
                        best = i
                if best < 0:
                    # Only where the env will ignore the action: anywhere else this is an error, raised before.
                    actions[row, part] = 0
                    continue
                total = 0.0
                for i in range(starts[part], starts[part + 1]):
                    is_legal = not masked or masks[row, i]
                    weights[i] = math.exp(outputs[p, n, i] - outputs[p, n, best]) if is_legal else 0.0
                    total += weights[i]
                choice = best if greedy else _index_at(weights, starts, part, noise[row, part] * total, best)
                actions[row, part] = choice - starts[part]
                log_prob += outputs[p, n, choice] - outputs[p, n, best] - math.log(total)
            for i in range(len(is_squashed)):
                mean, log_std = outputs[p, n, starts[-1] + i], outputs[p, n, starts[-1] + len(is_squashed) + i]
                z = 0.0 if greedy else noise[row, parts + i]
                actions[row, parts + i] = mean + z * math.exp(log_std)
                log_prob -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI
                if is_squashed[i]:
                    log_prob -= log_tanh_slope(actions[row, parts + i])
                if not math.isfinite(actions[row, parts + i]):
                    # A diverged member must not poison its envs. The NaN is found by its next update.
                    actions[row, parts + i], log_prob = 0.0, math.nan
            log_probs[row] = log_prob


@kernel
def log_probabilities(
    outputs: Floats, starts: NDArray[np.int64], is_squashed: Flags, masks: Flags, actions: Floats
) -> Floats:
    """Of given raw actions, as `choose` would report them. All the arrays go by sample."""
    result, parts, masked = np.empty(len(actions), np.float32), len(starts) - 1, masks.shape[1] > 0
    for n in range(len(actions)):
        log_prob = 0.0
        for part in range(parts):
            # As 1 / sum(exp(other - own)), which overflows only toward a probability of 0.
            own, total = outputs[n, starts[part] + int(actions[n, part])], 0.0
            for i in range(starts[part], starts[part + 1]):
                total += math.exp(np.float64(outputs[n, i]) - own) if not masked or masks[n, i] else 0.0
            log_prob -= math.log(max(total, 1.0))
        for i in range(len(is_squashed)):
            mean, log_std = outputs[n, starts[-1] + i], outputs[n, starts[-1] + len(is_squashed) + i]
            z = (actions[n, parts + i] - mean) * math.exp(-log_std)
            log_prob -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI
            if is_squashed[i]:
                log_prob -= log_tanh_slope(actions[n, parts + i])
        result[n] = log_prob
    return result


@routine
def log_tanh_slope(x: float) -> float:
    """log(1 - tanh(x)^2), in a form that holds where tanh rounds to 1."""
    return LOG_FOUR - 2 * abs(x) - 2 * math.log1p(math.exp(-2 * abs(x)))


@routine
def _index_at(weights: NDArray[np.float64], starts: NDArray[np.int64], part: int, mass: float, fallback: int) -> int:
    for i in range(starts[part], starts[part + 1]):
        mass -= weights[i]
        if mass < 0:
            return i
    return fallback
