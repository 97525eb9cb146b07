"""A native env's stages, as the tables that its kernels read. Without a curriculum there is one."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.curriculum import range_of
from evopuffer.errors import StageError
from evopuffer.native import NativeEnv
from evopuffer.sources.stages.setting import unknown_parameter

STEP, RESET, MASK, TIME_LIMIT, PARAMETERS = range(5)
LOW, HIGH, IS_WHOLE = range(3)


def functions_of(env: NativeEnv) -> list[int]:
    mask = env.mask.address if env.mask else 0
    return [env.step.address, env.reset.address, mask, env.max_episode_steps, len(env.parameters)]


def ranges_of(env: NativeEnv, values: Mapping[str, Any]) -> NDArray[np.float64]:
    """A line for each parameter. Compiled code checks no index, so no value outside its limits gets there."""
    known = [each.name for each in env.parameters]
    for name in values.keys() - known:
        raise unknown_parameter(name, known)
    lines = []
    for name, default, low, high in env.parameters:
        value = values.get(name, default)
        ends, is_whole = range_of(value) or (value, value), type(low) is type(high) is int
        if not all(
            isinstance(end, int | float | np.number) and low <= end <= high and not (is_whole and float(end) % 1)
            for end in ends
        ):
            kind = "a whole number" if is_whole else "a number"
            raise StageError(f"'{name}' should be {kind} from {low:g} to {high:g}, not {value!r}")
        lines.append([*ends, is_whole])
    return np.array(lines, np.float64).reshape(-1, 3)
