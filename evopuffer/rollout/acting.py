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

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


@kernel
def gather_features(row_map: Rows, observations: Floats, shift: Floats, scale: Floats, limit: Floats) -> Floats:
    """Each policy's rows through its own Scaler, as [P, n, features]."""
    features = np.empty((row_map.shape[0], row_map.shape[1], observations.shape[1]), np.float32)
    for p in range(row_map.shape[0]):
        for n in range(row_map.shape[1]):
            for i in range(observations.shape[1]):
                scaled = (observations[row_map[p, n], i] - shift[p, i]) * scale[p, i]
                features[p, n, i] = min(max(scaled, -limit[p]), limit[p])
    return features


@kernel
def choose_categorical(
    row_map: Rows, logits: Floats, noise: Floats, greedy: bool, actions: Floats, log_probs: Floats
) -> None:
    """Sample by inverting the distribution function at `noise`, which is uniform on [0, 1)."""
    weights = np.empty(logits.shape[2])
    for p in range(row_map.shape[0]):
        for n in range(row_map.shape[1]):
            row, best = row_map[p, n], 0
            for i in range(1, len(weights)):
                if logits[p, n, i] > logits[p, n, best]:
                    best = i
            total = 0.0
            for i in range(len(weights)):
                weights[i] = math.exp(logits[p, n, i] - logits[p, n, best])
                total += weights[i]
            choice = best if greedy else _index_at(weights, noise[row, 0] * total, best)
            actions[row, 0] = choice
            log_probs[row] = logits[p, n, choice] - logits[p, n, best] - math.log(total)


@routine
def _index_at(weights: NDArray[np.float64], mass: float, fallback: int) -> int:
    for i in range(len(weights)):
        mass -= weights[i]
        if mass < 0:
            return i
    return fallback


@kernel
def choose_gaussian(
    row_map: Rows, outputs: Floats, noise: Floats, greedy: bool, actions: Floats, log_probs: Floats
) -> None:
    """`outputs` holds means and then log deviations. The action is stored as drawn, before any clipping."""
    size = actions.shape[1]
    for p in range(row_map.shape[0]):
        for n in range(row_map.shape[1]):
            row, log_prob = row_map[p, n], 0.0
            for i in range(size):
                z = 0.0 if greedy else noise[row, i]
                actions[row, i] = outputs[p, n, i] + z * math.exp(outputs[p, n, size + i])
                log_prob -= 0.5 * z * z + outputs[p, n, size + i] + HALF_LOG_TWO_PI
                if not math.isfinite(actions[row, i]):
                    # A diverged member must not poison its envs. The NaN is found by its next update.
                    actions[row, i], log_prob = 0.0, math.nan
            log_probs[row] = log_prob
