"""Refusing what an env returned, before anything learns from it."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.errors import EnvError
from evopuffer.jit import kernel
from evopuffer.sources.batch import CHOSEN, Buffers, Rows
from evopuffer.spaces.roster import Roster

_FAULTS = (
    "NaN or inf in its observation",
    "NaN or inf in its final observation",
    "NaN or inf in its reward",
    "an action mask that allows no action",
)


def check_outputs(rows: Rows, buffers: Buffers, roster: Roster) -> None:
    row, fault = first_not_finite(rows, numbers_of(buffers))
    for group, codecs in roster.codecs.items() if buffers.shape.mask_size else ():
        if row < 0 and codecs.mask_size:
            own = roster.rows_of(group, rows) if len(roster.codecs) > 1 else rows
            row, fault = (
                first_without_choice(own, buffers.active, buffers.kinds, buffers.masks, codecs.head.starts),
                -1,
            )
    if row >= 0:
        agent = f", for agent '{list(roster.agents)[row % roster.size]}'" if roster.is_game else ""
        raise EnvError(f"env {buffers.indices[row]} returned {_FAULTS[fault]}{agent}")


def numbers_of(buffers: Buffers) -> tuple[NDArray[Any], ...]:
    return buffers.observations, buffers.final_observations, buffers.rewards, buffers.raw_rewards


@kernel
def first_not_finite(rows: Rows, numbers: tuple[NDArray[Any], ...]) -> tuple[int, int]:
    """The row and the index in _FAULTS, or a row of -1."""
    observations, final_observations, rewards, raw_rewards = numbers
    for row in rows:
        for i in range(observations.shape[1]):
            if not math.isfinite(observations[row, i]):
                return row, 0
            if not math.isfinite(final_observations[row, i]):
                return row, 1
        if not (math.isfinite(rewards[row]) and math.isfinite(raw_rewards[row])):
            return row, 2
    return -1, 0


@kernel
def first_without_choice(
    rows: Rows, active: NDArray[np.bool_], kinds: NDArray[np.uint8], masks: NDArray[np.bool_], starts: NDArray[np.int64]
) -> int:
    for row in rows:
        if active[row] and kinds[row] == CHOSEN:
            for part in range(len(starts) - 1):
                if not masks[row, starts[part] : starts[part + 1]].any():
                    return row
    return -1
