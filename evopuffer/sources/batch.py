"""The batch env contract, which every source of envs is adapted to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium
import numpy as np
from numpy.typing import DTypeLike, NDArray

from evopuffer.spaces.actions import ActionCodec
from evopuffer.spaces.observations import ObservationCodec

Rows = NDArray[np.int64]

_CACHE_LINE = 64


@dataclass(frozen=True)
class BufferShape:
    rows: int
    observation_size: int
    action_size: int


class Buffers:
    """The arrays that the trainer and its envs share, a row for each env copy, written in place.

    `allocate` supplies one zeroed block for all of them, which may be memory shared between processes.
    """

    def __init__(self, shape: BufferShape, allocate: Callable[[int], Any] = bytearray) -> None:
        self.shape = shape
        row_bytes = 8 * shape.observation_size + 4 * shape.action_size + 20
        memory = allocate(shape.rows * row_bytes + 9 * _CACHE_LINE)
        offset = 0

        def take(dtype: DTypeLike, *columns: int) -> NDArray[Any]:
            nonlocal offset
            array = np.ndarray((shape.rows, *columns), dtype, memory, offset)
            offset += -(-array.nbytes // _CACHE_LINE) * _CACHE_LINE
            return array

        # Written by the trainer. Envs skip a row that is not active.
        self.active = take(np.bool_)
        self.seeds = take(np.int64)
        self.actions = take(np.float32, shape.action_size)
        # Written by the envs. Where an episode ends, `observations` already starts the next one.
        self.observations = take(np.float32, shape.observation_size)
        self.final_observations = take(np.float32, shape.observation_size)
        self.rewards = take(np.float64)
        self.terminated = take(np.bool_)
        self.truncated = take(np.bool_)
        # Set while a row's env runs, so that one that takes its process down can be named.
        self.busy = take(np.bool_)


class BatchEnv(Protocol):
    """Env copies bound to some rows of the buffers."""

    def reset(self) -> None:
        """Start an episode from `seeds` in every active row."""

    def step(self) -> None:
        """Apply `actions` in every active row, and reset in the same step those whose episode ends."""

    def close(self) -> None: ...


class EnvSource(Protocol):
    """A recipe for envs. It is pickled to reach the workers."""

    observation_codec: ObservationCodec
    action_codec: ActionCodec
    time_limit: int | None
    compiled: bool
    """Whether a batch steps in compiled code, too fast for overlap or workers to pay."""

    def open_batch(self, buffers: Buffers, rows: Rows) -> BatchEnv: ...

    def make_env(self) -> gymnasium.Env[Any, Any]:
        """One ordinary Gymnasium env."""
