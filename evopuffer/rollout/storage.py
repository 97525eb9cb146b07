"""One rollout of the whole population. Arrays are [T, rows, ...], with each member's rows side by side."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.sources.batch import Buffers, BufferShape, Rows


@dataclass(frozen=True)
class Truncations:
    """The steps cut off by a time limit, with the observations that their episodes would have gone on from."""

    times: NDArray[np.int64]
    rows: Rows
    observations: NDArray[np.float32]


class Rollout:
    def __init__(self, horizon: int, rows: int, shape: BufferShape) -> None:
        self.horizon = horizon
        # What is known before a step, as the env gave it. The extra one is where the rollout stopped.
        self.observations = np.zeros((horizon + 1, rows, shape.observation_size), np.float32)
        self.masks = np.zeros((horizon + 1, rows, shape.mask_size), np.bool_)
        self.kinds = np.zeros((horizon + 1, rows), np.uint8)
        self.actions = np.zeros((horizon, rows, shape.action_size), np.float32)
        self.log_probs = np.zeros((horizon, rows), np.float32)
        self.rewards = np.zeros((horizon, rows))
        self.terminated = np.zeros((horizon, rows), np.bool_)
        self.ended = np.zeros((horizon, rows), np.bool_)
        self.raw_rewards = np.zeros((horizon, rows))
        self.raw_ended = np.zeros((horizon, rows), np.bool_)
        self._truncations: list[Truncations] = []

    def begin(self, buffers: Buffers) -> None:
        rows = slice(self.observations.shape[1])
        self.observations[0], self.masks[0] = buffers.observations[rows], buffers.masks[rows]
        self.kinds[0] = buffers.kinds[rows]
        nothing = np.zeros(0, np.int64)
        self._truncations = [Truncations(nothing, nothing, buffers.final_observations[nothing])]
        self._buffers = buffers
        self._seen = (
            *(buffers.observations, buffers.masks, buffers.kinds, buffers.actions, buffers.rewards),
            *(buffers.terminated, buffers.truncated, buffers.raw_rewards, buffers.raw_ended),
        )
        self._stored = (
            *(self.observations, self.masks, self.kinds, self.actions, self.rewards),
            *(self.terminated, self.ended, self.raw_rewards, self.raw_ended),
        )

    def record(self, time: int, rows: Rows) -> None:
        """Copy out what step `time` did in `rows`."""
        if _record(time, rows, self._seen, self._stored):
            buffers = self._buffers
            cut = rows[buffers.truncated[rows] & ~buffers.terminated[rows]]
            self._truncations.append(Truncations(np.full(len(cut), time), cut, buffers.final_observations[cut]))

    def truncations(self) -> Truncations:
        return Truncations(
            np.concatenate([each.times for each in self._truncations]),
            np.concatenate([each.rows for each in self._truncations]),
            np.concatenate([each.observations for each in self._truncations]),
        )


@kernel
def _record(time: int, rows: Rows, seen: tuple[NDArray[Any], ...], stored: tuple[NDArray[Any], ...]) -> bool:
    """Returns whether any row was truncated. Where both flags are set, termination wins."""
    observations, masks, kinds, actions, rewards, terminated, truncated, raw_rewards, raw_ended = seen
    all_observations, all_masks, all_kinds, all_actions, all_rewards = stored[:5]
    all_terminated, all_ended, all_raw_rewards, all_raw_ended = stored[5:]
    any_truncated = False
    for row in rows:
        for feature in range(observations.shape[1]):
            all_observations[time + 1, row, feature] = observations[row, feature]
        for logit in range(masks.shape[1]):
            all_masks[time + 1, row, logit] = masks[row, logit]
        all_kinds[time + 1, row] = kinds[row]
        for dimension in range(actions.shape[1]):
            all_actions[time, row, dimension] = actions[row, dimension]
        all_rewards[time, row], all_raw_rewards[time, row] = rewards[row], raw_rewards[row]
        all_terminated[time, row], all_raw_ended[time, row] = terminated[row], raw_ended[row]
        all_ended[time, row] = terminated[row] or truncated[row]
        any_truncated |= truncated[row] and not terminated[row]
    return any_truncated
