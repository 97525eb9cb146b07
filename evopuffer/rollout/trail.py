"""One member's steps, in the form in which another member can learn from them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.rollout.storage import Rollout

_BY_STEP = ("observations", "masks", "kinds", "actions", "log_probs", "rewards", "terminated", "ended")


class Trail(NamedTuple):
    """As in a Rollout, [T, N, ...], with one more observation, mask and kind."""

    observations: NDArray[np.float32]
    masks: NDArray[np.bool_]
    kinds: NDArray[np.uint8]
    actions: NDArray[np.float32]
    log_probs: NDArray[np.float32]
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    ended: NDArray[np.bool_]
    cut_times: NDArray[np.int64]
    """With the next two: when and where a time limit cut an episode off, and its final observation."""
    cut_columns: NDArray[np.int64]
    cut_observations: NDArray[np.float32]

    @classmethod
    def of(cls, rollout: Rollout, columns: slice) -> Self:
        cuts = rollout.truncations()
        own = (cuts.rows >= columns.start) & (cuts.rows < columns.stop)
        by_step = [getattr(rollout, name)[:, columns] for name in _BY_STEP]
        return cls._make([*by_step, cuts.times[own], cuts.rows[own] - columns.start, cuts.observations[own]])


def side_by_side(trails: Sequence[Trail]) -> Trail:
    envs = trails[0].rewards.shape[1]
    moved = [trail._replace(cut_columns=trail.cut_columns + place * envs) for place, trail in enumerate(trails)]
    fields: list[NDArray[Any]] = [
        np.concatenate([getattr(trail, name) for trail in moved], axis=int(name in _BY_STEP)) for name in Trail._fields
    ]
    return Trail._make(fields)
