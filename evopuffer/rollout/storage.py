"""One rollout of the whole population. Arrays are [T, rows, ...], with each member's rows side by side."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.sources.batch import Buffers, Rows


@dataclass(frozen=True)
class Truncations:
    """The steps cut off by a time limit, with the observations that their episodes would have gone on from."""

    times: NDArray[np.int64]
    rows: Rows
    observations: NDArray[np.float32]


class Rollout:
    def __init__(self, horizon: int, rows: int, observation_size: int, action_size: int) -> None:
        self.horizon = horizon
        # Raw, as the env gave them. The extra one is where the rollout stopped.
        self.observations = np.zeros((horizon + 1, rows, observation_size), np.float32)
        self.actions = np.zeros((horizon, rows, action_size), np.float32)
        self.log_probs = np.zeros((horizon, rows), np.float32)
        self.rewards = np.zeros((horizon, rows))
        self.terminated = np.zeros((horizon, rows), np.bool_)
        self.ended = np.zeros((horizon, rows), np.bool_)
        self._truncations: list[Truncations] = []

    def begin(self, buffers: Buffers) -> None:
        self.observations[0] = buffers.observations[: self.observations.shape[1]]
        nothing = np.zeros(0, np.int64)
        self._truncations = [Truncations(nothing, nothing, buffers.final_observations[nothing])]

    def record(self, time: int, rows: Rows, buffers: Buffers) -> None:
        """Copy out what step `time` did in `rows`."""
        stored = (self.observations, self.actions, self.rewards, self.terminated, self.ended)
        seen = (buffers.observations, buffers.actions, buffers.rewards, buffers.terminated, buffers.truncated)
        if _record(time, rows, seen, stored):
            cut = rows[buffers.truncated[rows] & ~buffers.terminated[rows]]
            self._truncations.append(Truncations(np.full(len(cut), time), cut, buffers.final_observations[cut]))

    def truncations(self) -> Truncations:
        return Truncations(
            np.concatenate([each.times for each in self._truncations]),
            np.concatenate([each.rows for each in self._truncations]),
            np.concatenate([each.observations for each in self._truncations]),
        )


_Step = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float64], NDArray[np.bool_], NDArray[np.bool_]]


@kernel
def _record(time: int, rows: Rows, seen: _Step, stored: _Step) -> bool:
    """Returns whether any row was truncated. Where both flags are set, termination wins."""
    observations, actions, rewards, terminated, truncated = seen
    all_observations, all_actions, all_rewards, all_terminated, all_ended = stored
    any_truncated = False
    for row in rows:
        for feature in range(observations.shape[1]):
            all_observations[time + 1, row, feature] = observations[row, feature]
        for dimension in range(actions.shape[1]):
            all_actions[time, row, dimension] = actions[row, dimension]
        all_rewards[time, row] = rewards[row]
        all_terminated[time, row] = terminated[row]
        all_ended[time, row] = terminated[row] or truncated[row]
        any_truncated |= truncated[row] and not terminated[row]
    return any_truncated
