"""The rollout buffer. Its arrays are [T, columns, ...], and each member has N neighbouring columns."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import DROPPED, IDLE, Buffers, BufferShape, Rows
from evopuffer.jit import kernel
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import NO_RECURRENT_STATE, Floats
from evopuffer.ppo.frames import FrameStore, PlaneIds
from evopuffer.ppo.objective import Array

_TRAINING_FIELDS = ("observations", "masks", "kinds", "actions", "rewards", "terminated")
_COPIED_FIELDS = (*_TRAINING_FIELDS, "raw_rewards", "raw_ended", "info_values", "variants")


class Truncations(NamedTuple):
    """The steps at which a time limit cut an episode off, and the final inputs that their values bootstrap from."""

    times: NDArray[np.int64]
    columns: Rows
    observations: Floats
    planes: PlaneIds

    def where(self, chosen: NDArray[Any]) -> "Truncations":
        return Truncations._make(field[chosen] for field in self)


class Trajectory(NamedTuple):
    """Some columns of a rollout, as [T, N, ...]. What is known before a step has T + 1 entries.

    The fields of type Array may be tensors on the torch learner's device. The others are always on the host.
    """

    observations: Array
    masks: Array
    kinds: NDArray[np.uint8]
    actions: Array
    log_probs: Array
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    ended: NDArray[np.bool_]
    values: Array
    """The values that a network with a trunk gave as it acted."""
    recurrent_state: Array
    planes: Array
    """The images, as the Planes of a FrameStore, or from a device as plain pixels."""
    truncation_times: NDArray[np.int64]
    truncation_columns: NDArray[np.int64]
    final_observations: Array
    final_planes: Array

    @property
    def is_real(self) -> NDArray[np.bool_]:
        """Whether each step was taken, and is not padding."""
        return self.kinds[:-1] < IDLE

    @property
    def has_inputs(self) -> NDArray[np.bool_]:
        """Whether each of the T + 1 entries is a step, or is what one bootstraps from. Padding has no inputs."""
        is_real = np.pad(self.is_real, ((0, 1), (0, 0)))
        return is_real | np.roll(is_real, 1, axis=0)

    @property
    def is_boundary(self) -> NDArray[np.bool_]:
        """Whether the next step does not continue this one."""
        return self.ended | ~self.is_real


STEP_FIELDS = Trajectory._fields[: Trajectory._fields.index("planes") + 1]


def side_by_side(trajectories: Sequence[Trajectory], concatenate: Callable[..., Array] = np.concatenate) -> Trajectory:
    """Join trajectories of the same length into a new one that has all of their columns."""
    starts = np.cumsum([0, *(part.rewards.shape[1] for part in trajectories)])
    moved = [
        part._replace(truncation_columns=part.truncation_columns + starts[i]) for i, part in enumerate(trajectories)
    ]
    *steps, times, columns, final_observations, final_planes = zip(*moved, strict=True)
    truncations = (concatenate(arrays, 0) for arrays in (times, columns, final_observations, final_planes))
    return Trajectory._make([*(concatenate(arrays, 1) for arrays in steps), *truncations])


def with_newest(rollouts: Sequence[Trajectory], newest: Trajectory, reused: int) -> list[Trajectory]:
    """Put a rollout before `reused` earlier ones. Those are dropped if a program has changed the horizon since."""
    return [newest, *(old for old in rollouts[:reused] if len(old.rewards) == len(newest.rewards))]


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
        self.terminated, self.ended, self.raw_ended = np.zeros((3, horizon, columns), np.bool_)
        self.variants = np.zeros((horizon, columns), np.int16)
        self.info_values = np.zeros((horizon, columns, len(shape.info_keys)))
        self.lengths = np.zeros(columns, np.int64)
        """The steps taken in each column. The rest of a column is IDLE padding."""
        self.episode_steps = np.zeros(columns, np.int64)
        """How long each column's episode had lasted when the run last read the rollout's outcomes."""
        self.truncations: list[Truncations] = []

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

    def trajectory(self, position: int, start: int = 0, stop: int | None = None) -> Trajectory:
        """Return a view of a member's steps, or of some of them. The next rollout overwrites it."""
        stop = stop or self.horizon
        arrays = [getattr(self, name) for name in STEP_FIELDS]
        *steps, planes = (
            array[start : stop + len(array) - self.horizon, self.columns_of(position)] for array in arrays
        )
        # Joining once for all members keeps the cost linear in their number.
        if len(self.truncations) > 1:
            self.truncations = [Truncations._make(map(np.concatenate, zip(*self.truncations, strict=True)))]
        (found,) = self.truncations
        found = found.where((found.columns // self.width == position) & (found.times >= start) & (found.times < stop))
        # The order must not depend on the order in which the envs finished.
        times, columns, final_observations, final_planes = found.where(np.lexsort((found.columns, found.times)))
        finals = times - start, columns % self.width, final_observations, self.frames.planes(final_planes)
        return Trajectory._make([*steps, self.frames.planes(planes), *finals])

    def sample(self, position: int, count: int) -> Inputs:
        """Return evenly spaced inputs of one member."""
        kinds = self.kinds[:, self.columns_of(position)]
        steps = np.flatnonzero(kinds[:-1] < IDLE)
        steps = steps if len(steps) else np.arange(kinds.size)
        chosen = steps[np.linspace(0, len(steps) - 1, min(count, len(steps))).astype(np.int64)]
        at = chosen // self.width, position * self.width + chosen % self.width
        return Inputs(self.observations[at], self.frames.read(self.planes[at]), self.recurrent_state[at])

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
        self.truncations.append(Truncations(times, columns, observations, planes))


@kernel
def record_step(time: int, rows: Rows, buffers: tuple[NDArray[Any], ...], rollout: tuple[NDArray[Any], ...]) -> bool:
    """Copy the _COPIED_FIELDS arrays, and return whether any row was truncated. Termination wins over truncation."""
    observations, masks, kinds, actions, rewards, terminated = buffers[:6]
    raw_rewards, raw_ended, info_values, variants, truncated = buffers[6:]
    all_observations, all_masks, all_kinds, all_actions, all_rewards, all_terminated = rollout[:6]
    all_raw_rewards, all_raw_ended, all_info_values, all_variants, all_ended = rollout[6:]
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
        all_variants[time, row] = variants[row]
        all_rewards[time, row], all_raw_rewards[time, row] = rewards[row], raw_rewards[row]
        all_terminated[time, row], all_raw_ended[time, row] = terminated[row], raw_ended[row]
        all_ended[time, row] = terminated[row] or truncated[row]
        any_truncated |= truncated[row] and not terminated[row]
    return any_truncated
