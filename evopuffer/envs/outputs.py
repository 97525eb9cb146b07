"""Refuses non-finite observations or rewards, and action masks that allow nothing, before anything learns from them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import CHOSEN, Buffers, Rows
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.errors import EnvError
from evopuffer.jit import kernel
from evopuffer.text import format_number

_OBSERVATION, _FINAL_OBSERVATION, _REWARD, _MASK = range(4)

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def check_outputs(rows: Rows, buffers: Buffers, agent_spec: AgentSpec) -> None:
    numbers = float_outputs(buffers)
    if buffers.shape.is_precise:
        # The env checker's float64 observations are checked as training would see them.
        with np.errstate(over="ignore"):
            numbers = (*(observations.astype(np.float32) for observations in numbers[:2]), *numbers[2:])
    row, fault = first_not_finite(rows, numbers)
    for group, codecs in agent_spec.codecs.items() if buffers.shape.mask_size else ():
        if row < 0 and codecs.mask_size:
            group_rows = agent_spec.rows_of(group, rows) if len(agent_spec.codecs) > 1 else rows
            row = first_empty_mask(group_rows, buffers.active, buffers.kinds, buffers.masks, codecs.head.starts)
            fault = _MASK
    if row >= 0:
        agent = f", for agent '{list(agent_spec.agents)[row % agent_spec.size]}'" if agent_spec.is_multi_agent else ""
        raise EnvError(f"env {buffers.indices[row]} returned {_describe_fault(fault, row, buffers, agent_spec)}{agent}")


def float_outputs(buffers: Buffers) -> tuple[NDArray[Any], ...]:
    return buffers.observations, buffers.final_observations, buffers.rewards, buffers.raw_rewards


@kernel
def first_not_finite(rows: Rows, numbers: tuple[NDArray[Any], ...]) -> tuple[int, int]:
    """Return the first row with a NaN or inf and its fault code. The row is -1 if there is none."""
    observations, final_observations, rewards, raw_rewards = numbers
    for row in rows:
        for i in range(observations.shape[1]):
            if not math.isfinite(observations[row, i]):
                return row, _OBSERVATION
            if not math.isfinite(final_observations[row, i]):
                return row, _FINAL_OBSERVATION
        if not (math.isfinite(rewards[row]) and math.isfinite(raw_rewards[row])):
            return row, _REWARD
    return -1, 0


@kernel
def first_empty_mask(
    rows: Rows, active: NDArray[np.bool_], kinds: NDArray[np.uint8], masks: NDArray[np.bool_], starts: NDArray[np.int64]
) -> int:
    """Return the first row whose policy must act although its mask allows no action, or -1."""
    for row in rows:
        if active[row] and kinds[row] == CHOSEN:
            for part in range(len(starts) - 1):
                if not masks[row, starts[part] : starts[part + 1]].any():
                    return row
    return -1


def _describe_fault(fault: int, row: int, buffers: Buffers, agent_spec: AgentSpec) -> str:
    if fault in (_REWARD, _MASK):
        return "NaN or inf in its reward" if fault == _REWARD else "an action mask that allows no action"
    values = float_outputs(buffers)[fault][row]
    column = int(np.argmin(np.abs(values) <= _LARGEST_FLOAT32))
    codecs = (
        agent_spec.codecs[list(agent_spec.agents.values())[row % agent_spec.size]]
        if agent_spec.is_multi_agent
        else agent_spec.first_codecs
    )
    place = f"entry {column} of state()"
    for field in codecs.observations.fields:
        if 0 <= (entry := column - codecs.state_size - field.columns.start) < field.size:
            place = f"entry {entry} of {field.name}"
    where = f"in its {'final ' * (fault == _FINAL_OBSERVATION)}observation ({place})"
    value = float(values[column])
    if math.isfinite(value):
        return f"{format_number(value)}, which is too large for float32, {where}"
    # In float32 buffers, a value that was too large has already become inf.
    may_have_overflowed = math.isinf(value) and not buffers.shape.is_precise
    return f"{'inf, or a value too large for float32,' if may_have_overflowed else 'NaN or inf'} {where}"
