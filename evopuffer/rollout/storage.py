"""One rollout of the whole population. Arrays are [T, rows, ...], with each member's rows side by side."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.rollout.frames import FrameStore, PlaneIds
from evopuffer.sources.batch import DROPPED, IDLE, Buffers, BufferShape, Rows


class Truncations(NamedTuple):
    """The steps cut off by a time limit, with all that their episodes would have gone on from."""

    times: NDArray[np.int64]
    rows: Rows
    observations: NDArray[np.float32]
    planes: PlaneIds
    memory: NDArray[np.float32]


class Rollout:
    def __init__(self, horizon: int, rows: int, shape: BufferShape, frames: FrameStore) -> None:
        self.horizon, self.frames = horizon, frames
        # What is known before a step, as the env gave it. The extra one is where the rollout stopped.
        self.observations = np.zeros((horizon + 1, rows, shape.observation_size), np.float32)
        self.planes = np.zeros((horizon + 1, rows, frames.planes_per_row), np.int32)
        self.memory = np.zeros((horizon + 1, rows, 0, 2, 0), np.float32)
        self.values = np.zeros((horizon + 1, rows), np.float32)
        self.masks = np.zeros((horizon + 1, rows, shape.mask_size), np.bool_)
        self.kinds = np.zeros((horizon + 1, rows), np.uint8)
        self.actions = np.zeros((horizon, rows, shape.action_size), np.float32)
        self.log_probs = np.zeros((horizon, rows), np.float32)
        self.rewards = np.zeros((horizon, rows))
        self.terminated = np.zeros((horizon, rows), np.bool_)
        self.ended = np.zeros((horizon, rows), np.bool_)
        self.raw_rewards = np.zeros((horizon, rows))
        self.reported = np.zeros((horizon, rows, len(shape.info_keys)))
        self.reviewed = np.zeros((horizon, rows), np.bool_)
        self.raw_ended = np.zeros((horizon, rows), np.bool_)
        self._truncations: list[Truncations] = []

    def begin(self, buffers: Buffers, memory: NDArray[np.float32]) -> None:
        """`memory` is each row's LSTM state, which the caller goes on changing in place."""
        self._buffers, self._memory = buffers, memory
        rows = slice(self.observations.shape[1])
        self.frames.clear()
        self.planes[:] = 0
        self.observations[0], self.masks[0] = buffers.observations[rows], buffers.masks[rows]
        self.kinds[0], self.planes[0] = buffers.kinds[rows], self.frames.add(buffers.pixels[rows])
        if self.memory.shape[1:] != memory.shape:
            self.memory = np.zeros((self.horizon + 1, *memory.shape), np.float32)
        self.memory[0] = memory
        self._truncations = [self._cut(0, np.zeros(0, np.int64))]
        self.seen = (
            *(buffers.observations, buffers.masks, buffers.kinds, buffers.actions, buffers.rewards),
            *(buffers.terminated, buffers.truncated, buffers.raw_rewards, buffers.raw_ended),
            *(buffers.reported, buffers.reviewed),
        )
        self.stored = (
            *(self.observations, self.masks, self.kinds, self.actions, self.rewards),
            *(self.terminated, self.ended, self.raw_rewards, self.raw_ended),
            *(self.reported, self.reviewed),
        )

    def record(self, time: int, rows: Rows, dropped: Rows | None) -> None:
        """Copy out what step `time` did in `rows`, and clear the memory of those that start afresh."""
        buffers = self._buffers
        if record(time, rows, self.seen, self.stored):
            self._truncations.append(self._cut(time, rows[buffers.truncated[rows] & ~buffers.terminated[rows]]))
        if dropped is not None:
            self.kinds[time, dropped] = DROPPED
        if self.frames.planes_per_row:
            self.planes[time + 1, rows] = self.frames.add(buffers.pixels[rows])
        if self._memory.size:
            self._memory[rows[self.breaks(time, rows)]] = 0
            self.memory[time + 1, rows] = self._memory[rows]

    def add_truncations(self, times: NDArray[np.int64], rows: Rows, observations: NDArray[np.float32]) -> None:
        """Of steps that compiled code has recorded, which have no images and no memory."""
        planes = np.zeros((len(rows), 0), np.int32)
        self._truncations.append(Truncations(times, rows, observations, planes, self._memory[rows]))

    def part(self, start: int, stop: int) -> Self:
        """A view of some of its steps, to be learned from."""
        part = copy.copy(self)
        for name, array in vars(self).items():
            if isinstance(array, np.ndarray):
                setattr(part, name, array[start : stop + len(array) - self.horizon])
        cuts = self.truncations()
        cuts = Truncations._make(field[(cuts.times >= start) & (cuts.times < stop)] for field in cuts)
        part.horizon, part._truncations = stop - start, [cuts._replace(times=cuts.times - start)]
        return part

    def breaks(self, times: int | slice, rows: Rows | slice) -> NDArray[np.bool_]:
        """Whether nothing carries over from a step to the next."""
        return self.ended[times, rows] | (self.kinds[:-1][times, rows] >= IDLE)

    def truncations(self) -> Truncations:
        """By time and row, whichever lane came first."""
        cuts = Truncations._make(map(np.concatenate, zip(*self._truncations, strict=True)))
        order = np.lexsort((cuts.rows, cuts.times))
        return Truncations._make(field[order] for field in cuts)

    def _cut(self, time: int, rows: Rows) -> Truncations:
        finals, planes = self._buffers.final_observations[rows], self.frames.add(self._buffers.final_pixels[rows])
        return Truncations(np.full(len(rows), time), rows, finals, planes, self._memory[rows])


def fitted_memory(memory: NDArray[np.float32], shape: tuple[int, ...]) -> NDArray[np.float32]:
    """A child may have made the widest LSTM wider, or have replaced it. The others keep their state."""
    if memory.shape[1:] == shape:
        return memory
    fitted = np.zeros((len(memory), *shape), np.float32)
    if units := min(memory.shape[-1], shape[-1]):
        fitted[..., :units] = memory[..., :units]
    return fitted


@kernel
def record(time: int, rows: Rows, seen: tuple[NDArray[Any], ...], stored: tuple[NDArray[Any], ...]) -> bool:
    """Returns whether any row was truncated. Where both flags are set, termination wins."""
    observations, masks, kinds, actions, rewards, terminated, truncated, raw_rewards, raw_ended, reported, reviewed = (
        seen
    )
    all_observations, all_masks, all_kinds, all_actions, all_rewards = stored[:5]
    all_terminated, all_ended, all_raw_rewards, all_raw_ended, all_reported, all_reviewed = stored[5:]
    any_truncated = False
    for row in rows:
        for feature in range(observations.shape[1]):
            all_observations[time + 1, row, feature] = observations[row, feature]
        for logit in range(masks.shape[1]):
            all_masks[time + 1, row, logit] = masks[row, logit]
        all_kinds[time + 1, row] = kinds[row]
        for dimension in range(actions.shape[1]):
            all_actions[time, row, dimension] = actions[row, dimension]
        for key in range(reported.shape[1]):
            all_reported[time, row, key] = reported[row, key]
        all_reviewed[time, row] = reviewed[row]
        all_rewards[time, row], all_raw_rewards[time, row] = rewards[row], raw_rewards[row]
        all_terminated[time, row], all_raw_ended[time, row] = terminated[row], raw_ended[row]
        all_ended[time, row] = terminated[row] or truncated[row]
        any_truncated |= truncated[row] and not terminated[row]
    return any_truncated
