"""Sums along time. Arrays are [T, N]; `ended[t]` means that step t was the last of its episode.

`kinds` says which steps were real. The result for any other is 0, and is not to be used.
"""

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.sources.batch import DROPPED, IDLE


@kernel
def advantages(
    rewards: NDArray[np.float64],
    values: NDArray[np.float32],
    next_values: NDArray[np.float32],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    gamma: float,
    gae_lambda: float,
    ratios: NDArray[np.float32] | None = None,
) -> NDArray[np.float32]:
    """Generalized advantage estimation (Schulman et al., 2016, equation 16).

        A[t] = r[t] + gamma * V'[t] - V[t] + gamma * lambda * A[t + 1]

    V'[t] is the value of where step t led: 0 after a termination, and the final observation's value after
    a truncation. The trace is cut at either, since step t + 1 belongs to another episode.

    For steps that another policy took, A[t + 1] is also multiplied by `ratios[t + 1]`, the clipped ratio of the
    two policies' probabilities (V-trace; Espeholt et al., 2018).
    """
    result = np.empty(rewards.shape, np.float32)
    trace = np.zeros(rewards.shape[1])
    for t in range(len(rewards) - 1, -1, -1):
        for n in range(len(trace)):
            surprise = rewards[t, n] + gamma * next_values[t, n] - values[t, n]
            trace[n] = surprise if ended[t, n] else surprise + gamma * gae_lambda * trace[n]
            if kinds[t, n] >= IDLE:
                trace[n] = 0.0
            result[t, n] = trace[n]
            if ratios is not None:
                trace[n] *= ratios[t, n]
    return result


@kernel
def running_returns(
    rewards: NDArray[np.float64],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    gamma: float,
    carried: NDArray[np.float64],
) -> NDArray[np.float64]:
    """R[t] = r[t] + gamma * R[t - 1] within an episode. `carried` holds R between rollouts and is updated."""
    result = np.zeros(rewards.shape)
    for t in range(len(rewards)):
        for n in range(len(carried)):
            if kinds[t, n] < IDLE:
                result[t, n] = rewards[t, n] + gamma * carried[n]
                carried[n] = 0.0 if ended[t, n] else result[t, n]
            elif kinds[t, n] == DROPPED:
                carried[n] = 0.0
    return result
