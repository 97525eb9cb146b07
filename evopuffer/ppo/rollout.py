"""The rollout buffer. Its arrays are [T, columns, ...], and each member has N neighbouring columns."""

import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import DROPPED, IDLE, Buffers, BufferShape, Rows
from evopuffer.jit import kernel
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import NO_RECURRENT_STATE, Floats
from evopuffer.ppo.frames import FrameStore, PlaneIds, Planes

STEP_FIELDS = ("observations", "masks", "kinds", "actions", "log_probs", "rewards", "terminated", "ended")
_TRUNK_FIELDS = ("recurrent_state", "planes")
_TRAINING_FIELDS = ("observations", "masks", "kinds", "actions", "rewards", "terminated")
_COPIED_FIELDS = (*_TRAINING_FIELDS, "raw_rewards", "raw_ended", "info_values", "reviewed")


class Truncations(NamedTuple):
    """The steps at which a time limit cut an episode off, and the final inputs that their values bootstrap from."""

    times: NDArray[np.int64]
    columns: Rows
    observations: Floats
    planes: PlaneIds
    recurrent_state: Floats

    def where(self, chosen: NDArray[Any]) -> "Truncations":
        return Truncations._make(field[chosen] for field in self)


class Trajectory(NamedTuple):
    """One member's part of a rollout, as [T, N, ...]. What is known before a step has T + 1 entries."""

    observations: Floats
    masks: NDArray[np.bool_]
    kinds: NDArray[np.uint8]
    actions: Floats
    log_probs: Floats
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    ended: NDArray[np.bool_]
    recurrent_state: Floats
    planes: Planes
    truncation_times: NDArray[np.int64]
    truncation_columns: NDArray[np.int64]
    final_observations: Floats
    final_planes: Planes

    @property
    def is_real(self) -> NDArray[np.bool_]:
        """Whether each step was taken, and is not padding."""
        return self.kinds[:-1] < IDLE

    @property
    def is_boundary(self) -> NDArray[np.bool_]:
        """Whether the next step does not continue this one."""
        return self.ended | ~self.is_real

    def all_observations(self) -> Floats:
        """Return every observation that needs a value: those of the steps, and then those of the truncations."""
        return np.vstack([self.observations.reshape(self.kinds.size, -1), self.final_observations])


class Rollout:
    def __init__(self, horizon: int, members: int, width: int, shape: BufferShape, frames: FrameStore) -> None:
        self.horizon, self.width, self.frames = horizon, width, frames
        columns = members * width
        # These hold what is known before a step. The extra entry is where the rollout stopped.
        self.observations = np.zeros((horizon + 1, columns, shape.observation_size), np.float32)
        self.planes = np.zeros((horizon + 1, columns, frames.planes_per_row), np.int32)
        self.recurrent_state = np.zeros((horizon + 1, columns, *NO_RECURRENT_STATE), np.float32)
        self.values = np.zeros((horizon + 1, columns), np.float32)
        self.masks = np.zeros((horizon + 1, columns, shape.mask_size), np.bool_)
        self.kinds = np.zeros((horizon + 1, columns), np.uint8)
        self.actions = np.zeros((horizon, columns, shape.action_size), np.float32)
        self.log_probs = np.zeros((horizon, columns), np.float32)
        self.rewards, self.raw_rewards = np.zeros((2, horizon, columns))
        self.terminated, self.ended, self.raw_ended, self.reviewed = np.zeros((4, horizon, columns), np.bool_)
        self.info_values = np.zeros((horizon, columns, len(shape.info_keys)))
        self.lengths = np.zeros(columns, np.int64)
        """The steps taken in each column. The rest of a column is IDLE padding."""
        self.episode_steps = np.zeros(columns, np.int64)
        """How long each column's episode had lasted when the run last read the rollout's outcomes."""
        self.discounted_returns: dict[int, NDArray[np.float64]] = {}
        """For each position, the return so far of the episodes that it learns from. Reward normalization needs it."""
        self.truncations: list[Truncations] = []
        self.earlier: list[list[Trajectory]] = [[] for _ in range(members)]
        """Each member's latest trajectories, newest first, which its next update reuses."""
        self.noise_correlations = np.zeros(members)
        """The correlation of the action noise in each member's exploring envs."""

    def forget_member(self, position: int) -> None:
        """Drop what a position carries from one rollout to the next, because its envs are reset."""
        self.discounted_returns.pop(position, None)
        self.episode_steps[self.columns_of(position)] = 0
        self.earlier[position], self.noise_correlations[position] = [], 0

    def begin(self, buffers: Buffers, recurrent_state: Floats) -> None:
        """Start from the envs' present observations. The caller goes on changing `recurrent_state` in place."""
        self._clear(buffers, recurrent_state)
        rows = slice(len(self.lengths))
        self.observations[0], self.masks[0] = buffers.observations[rows], buffers.masks[rows]
        self.kinds[0], self.planes[0] = buffers.kinds[rows], self.frames.add(buffers.pixels[rows])
        self.recurrent_state[0] = recurrent_state
        self.copy_from = tuple(getattr(buffers, name) for name in (*_COPIED_FIELDS, "truncated"))
        self.copy_to = tuple(getattr(self, name) for name in (*_COPIED_FIELDS, "ended"))

    def record(self, time: int, rows: Rows, dropped: Rows | None) -> None:
        """Store the result of step `time`, and clear the recurrent state of the rows that start a new episode."""
        buffers = self._buffers
        if record_step(time, rows, self.copy_from, self.copy_to):
            truncated = rows[buffers.truncated[rows] & ~buffers.terminated[rows]]
            self._add_truncations(np.full(len(truncated), time), truncated, truncated)
        if dropped is not None:
            self.kinds[time, dropped] = DROPPED
        if self.frames.planes_per_row:
            self.planes[time + 1, rows] = self.frames.add(buffers.pixels[rows])
        if self._live_state.size:
            self._live_state[rows[self.ended[time, rows] | (self.kinds[time, rows] >= IDLE)]] = 0
            self.recurrent_state[time + 1, rows] = self._live_state[rows]

    def columns_of(self, position: int) -> slice:
        return slice(position * self.width, (position + 1) * self.width)

    def truncations_of(self, position: int) -> Truncations:
        """Return a member's truncations by time and column, whatever the order in which its envs finished."""
        joined = Truncations._make(map(np.concatenate, zip(*self.truncations, strict=True)))
        # Joining once for all members keeps the cost linear in their number.
        self.truncations = [joined]
        found = joined.where(joined.columns // self.width == position)
        return found.where(np.lexsort((found.columns, found.times)))

    def trajectory(self, position: int) -> Trajectory:
        """Return a copy of a member's steps, which later rollouts leave as it is."""
        *steps, planes = (
            getattr(self, name)[:, self.columns_of(position)].copy() for name in STEP_FIELDS + _TRUNK_FIELDS
        )
        times, columns, final_observations, final_planes, _ = self.truncations_of(position)
        finals = times, columns % self.width, final_observations, self.frames.planes(final_planes)
        return Trajectory._make([*steps, self.frames.planes(planes), *finals])

    def sample(self, position: int, count: int) -> Inputs:
        """Return evenly spaced inputs of one member."""
        kinds = self.kinds[:, self.columns_of(position)]
        steps = np.flatnonzero(kinds[:-1] < IDLE)
        steps = steps if len(steps) else np.arange(kinds.size)
        chosen = steps[np.linspace(0, len(steps) - 1, min(count, len(steps))).astype(np.int64)]
        at = chosen // self.width, position * self.width + chosen % self.width
        return Inputs(self.observations[at], self.frames.read(self.planes[at]), self.recurrent_state[at])

    def part(self, start: int, stop: int) -> Self:
        """Return a view of some of the steps, for members whose horizon is shorter than the rollout."""
        if stop - start == self.horizon:
            return self
        part = copy.copy(self)
        for name in (*STEP_FIELDS, *_TRUNK_FIELDS, "values"):
            array = getattr(self, name)
            setattr(part, name, array[start : stop + len(array) - self.horizon])
        part.horizon, part.lengths = stop - start, np.maximum(self.lengths - start, 0)
        moved = [found._replace(times=found.times - start) for found in self.truncations]
        part.truncations = [found.where((found.times >= 0) & (found.times < part.horizon)) for found in moved]
        return part

    def _clear(self, buffers: Buffers, recurrent_state: Floats) -> None:
        self._buffers, self._live_state = buffers, recurrent_state
        self.frames.clear()
        self.planes[:], self.lengths[:], self.truncations = 0, 0, []
        if self.recurrent_state.shape[2:] != recurrent_state.shape[1:]:
            self.recurrent_state = np.zeros((*self.kinds.shape, *recurrent_state.shape[1:]), np.float32)
        self._add_truncations(*np.zeros((3, 0), np.int64))

    def _add_truncations(self, times: NDArray[np.int64], columns: Rows, rows: Rows) -> None:
        observations = self._buffers.final_observations[rows, : self.observations.shape[2]]
        planes = self.frames.add(self._buffers.final_pixels[rows, : self.frames.row_bytes])
        self.truncations.append(Truncations(times, columns, observations, planes, self._live_state[rows]))


@kernel
def record_step(time: int, rows: Rows, buffers: tuple[NDArray[Any], ...], rollout: tuple[NDArray[Any], ...]) -> bool:
    """Copy the _COPIED_FIELDS arrays, and return whether any row was truncated. Termination wins over truncation."""
    observations, masks, kinds, actions, rewards, terminated = buffers[:6]
    raw_rewards, raw_ended, info_values, reviewed, truncated = buffers[6:]
    all_observations, all_masks, all_kinds, all_actions, all_rewards, all_terminated = rollout[:6]
    all_raw_rewards, all_raw_ended, all_info_values, all_reviewed, all_ended = rollout[6:]
    any_truncated = False
    for row in rows:
        for feature in range(observations.shape[1]):
            all_observations[time + 1, row, feature] = observations[row, feature]
        for logit in range(masks.shape[1]):
            all_masks[time + 1, row, logit] = masks[row, logit]
        all_kinds[time + 1, row] = kinds[row]
        for dimension in range(actions.shape[1]):
            all_actions[time, row, dimension] = actions[row, dimension]
        for key in range(info_values.shape[1]):
            all_info_values[time, row, key] = info_values[row, key]
        all_reviewed[time, row] = reviewed[row]
        all_rewards[time, row], all_raw_rewards[time, row] = rewards[row], raw_rewards[row]
        all_terminated[time, row], all_raw_ended[time, row] = terminated[row], raw_ended[row]
        all_ended[time, row] = terminated[row] or truncated[row]
        any_truncated |= truncated[row] and not terminated[row]
    return any_truncated
