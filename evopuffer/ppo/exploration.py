"""Exploration for continuous actions: while rewards are sparse, some envs get action noise that is correlated in time.

Independent noise averages out, so it hardly moves anything that has inertia. Correlated noise keeps the distribution
of each single action, which is all that PPO's ratio reads, but it biases the policy gradient. With dense rewards that
costs more than it finds, so it is used sparingly.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import Rows
from evopuffer.envs.spaces.actions import Head
from evopuffer.jit import kernel
from evopuffer.networks.spec import Floats
from evopuffer.ppo.rollout import Trajectory

# One in this many of a member's envs explores.
_ENVS_PER_EXPLORER = 4
# Rewards count as sparse while less than this fraction of a rollout's steps have a positive one.
_SPARSE_FRACTION = 0.05
# After this schedule progress all noise is independent, so that the policy ends on an unbiased gradient.
_LAST_EXPLORATION = 0.5


def next_noise_correlation(latest: Sequence[Trajectory], config: PPOConfig, progress: float) -> float:
    """Return the correlation of the noise in a member's exploring envs for its next rollout."""
    if not config.noise_correlation or progress >= _LAST_EXPLORATION:
        return 0.0
    rewarded = sum(np.count_nonzero((steps.rewards > 0) & steps.is_real) for steps in latest)
    is_sparse = rewarded < _SPARSE_FRACTION * sum(np.count_nonzero(steps.is_real) for steps in latest)
    return config.noise_correlation if is_sparse else 0.0


def explorer_count(envs: int) -> int:
    return max(envs // _ENVS_PER_EXPLORER, 1)


def explores_in_turn(envs: int, turn: int) -> bool:
    """Return whether a member with `envs` envs explores in this turn.

    A member that explores uses at least one env. An island's members with few envs therefore take turns, which keeps
    the fraction of its envs that explore near that of a single agent.
    """
    return turn % max(_ENVS_PER_EXPLORER // envs, 1) == 0


def correlate_noise(noise: Floats, row_map: Rows, head: Head, correlations: NDArray[np.float64]) -> None:
    """Make the Gaussian noise of each member's last rows an AR(1) process of the same variance, in place.

    `noise` is [T, rows, action size], and z[t] becomes c * z[t - 1] + sqrt(1 - c^2) * z[t].
    """
    explorers = explorer_count(row_map.shape[1])
    for p in np.flatnonzero(correlations) if head.dimensions else ():
        _autoregress(noise, row_map[p, -explorers:], len(head.choices), correlations[p])


@kernel
def _autoregress(noise: Floats, rows: Rows, first_gaussian: int, correlation: float) -> None:
    innovation = math.sqrt(1 - correlation**2)
    for t in range(1, len(noise)):
        for row in rows:
            for i in range(first_gaussian, noise.shape[2]):
                noise[t, row, i] = correlation * noise[t - 1, row, i] + innovation * noise[t, row, i]
