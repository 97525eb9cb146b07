"""One group's rollout in an env with several agents, where each row keeps its own time.

A row's steps are its agent's moves, one after the other, with IDLE padding behind them. A move is paid all that
arrives until the agent's next move or the end of its life. So turns, deaths and returns are gone from what is stored,
and it is learned from as any rollout is.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.rollout.frames import FrameStore
from evopuffer.rollout.storage import Rollout, Truncations, fitted_memory
from evopuffer.sources.batch import DROPPED, IDLE, Buffers, BufferShape, Rows
from evopuffer.spaces.codecs import Codecs
from evopuffer.spaces.roster import Roster

Floats = NDArray[np.float32]
_OF_A_MOVE = ("observations", "masks", "kinds", "actions", "log_probs", "values", "rewards")


class AgentRollout(Rollout):
    """Arguments called `rows` are rows of the buffers, and so are the arrays that come with them."""

    def __init__(self, horizon: int, rows: Rows, codecs: Codecs, buffers: Buffers, frames: FrameStore) -> None:
        self._shape = BufferShape.of(Roster.alone(codecs), len(rows))
        super().__init__(horizon, len(rows), self._shape, frames)
        self._buffers, self._rows = buffers, rows
        self._columns = np.full(buffers.shape.rows, -1)
        self._columns[rows] = np.arange(len(rows))
        self.stops = np.zeros(len(rows), np.int64)
        # The rows whose latest move is still being paid, and those such moves that the last rollout left over.
        self._open = np.zeros(buffers.shape.rows, np.bool_)
        self._left_over: dict[str, NDArray[Any]] = {}
        self._left_rows = rows[:0]

    def forget(self, rows: Rows) -> None:
        """Between rollouts, for rows that start a new episode."""
        self._open[rows] = False

    def open_rollout(self, memory: Floats) -> None:
        self._memory = memory
        if self.memory.shape[2:] != memory.shape[1:]:
            self.memory = np.zeros((self.horizon + 1, len(self._rows), *memory.shape[1:]), np.float32)
        self.frames.clear()
        self.kinds[:], self.stops[:], self.planes[:], self.terminated[:], self.ended[:] = IDLE, 0, 0, False, False
        self._truncations = [self._cuts(self._rows[:0])]
        if (kept := self._open[self._left_rows]).any():
            columns = self._columns[self._left_rows[kept]]
            for name in _OF_A_MOVE:
                getattr(self, name)[0, columns] = self._left_over[name][kept]
            self.planes[0, columns] = self.frames.add(self._left_over["pixels"][kept])
            self.memory[0, columns] = fitted_memory(self._left_over["memory"][kept], memory.shape[1:])
            self.stops[columns] = 1

    def note_inputs(self, rows: Rows) -> None:
        """Of agents that are about to act, before their memory moves on."""
        buffers, shape, at = self._buffers, self._shape, self._next(rows)
        self.observations[at] = buffers.observations[rows, : shape.observation_size]
        if shape.mask_size:
            self.masks[at] = buffers.masks[rows, : shape.mask_size]
        if shape.pixel_bytes:
            self.planes[at] = self.frames.add(buffers.pixels[rows, : shape.pixel_bytes])
        if self._memory.size:
            self.memory[at] = self._memory[rows]

    def note_moves(self, rows: Rows, log_probs: Floats, values: Floats) -> None:
        at = self._next(rows)
        self.actions[at], self.kinds[at] = (
            self._buffers.actions[rows, : self._shape.action_size],
            self._buffers.kinds[rows],
        )
        self.log_probs[at], self.values[at], self.rewards[at] = log_probs[rows], values[rows], 0
        self.stops[at[1]] += 1
        self._open[rows] = True

    def note_outcomes(self, rows: Rows, dropped: Rows | None) -> None:
        """Of a step. `rows` and `dropped` may hold other groups' rows too."""
        buffers = self._buffers
        if dropped is not None:
            self.kinds[self._latest(dropped[self._open[dropped]])], self._open[dropped] = DROPPED, False
        rows = rows[self._open[rows]]
        self.rewards[self._latest(rows)] += buffers.rewards[rows]
        if len(ended := rows[buffers.terminated[rows] | buffers.truncated[rows] | buffers.raw_ended[rows]]):
            is_cut = buffers.truncated[ended] & ~buffers.terminated[ended]
            self.ended[self._latest(ended)], self.terminated[self._latest(ended)] = True, ~is_cut
            if is_cut.any():
                self._truncations.append(self._cuts(ended[is_cut]))
            self._open[ended] = False

    def close_rollout(self) -> None:
        """A move whose outcome is not yet known goes to the next rollout. Here, the move before it leads up to it."""
        waits = self._open[self._rows] & (self._buffers.kinds[self._rows] >= IDLE)
        self._left_rows, at = self._rows[waits], self._latest(self._rows[waits])
        self._left_over = {name: getattr(self, name)[at] for name in (*_OF_A_MOVE, "memory")}
        self._left_over["pixels"] = self.frames.read(self.planes[at])
        self.kinds[at], self.stops[waits] = IDLE, at[0]
        self.note_inputs(self._rows[~waits])
        self._open[self._rows[~waits]] = False

    def _next(self, rows: Rows) -> tuple[Rows, Rows]:
        columns = self._columns[rows]
        return self.stops[columns], columns

    def _latest(self, rows: Rows) -> tuple[Rows, Rows]:
        columns = self._columns[rows]
        return self.stops[columns] - 1, columns

    def _cuts(self, rows: Rows) -> Truncations:
        finals = self._buffers.final_observations[rows, : self._shape.observation_size]
        planes = self.frames.add(self._buffers.final_pixels[rows, : self._shape.pixel_bytes])
        return Truncations(*self._latest(rows), finals, planes, self._memory[rows])
