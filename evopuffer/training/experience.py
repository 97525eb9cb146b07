"""Steps that the population has taken, as its members learn from them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.forward import Inputs
from evopuffer.rollout.storage import Rollout
from evopuffer.sources.batch import IDLE, Rows


@dataclass(frozen=True)
class Experience:
    rollout: Rollout
    rows: Rows
    """[P, N]"""
    stops: NDArray[np.int64]
    """How many steps each row took."""
    discounted_returns: NDArray[np.float64]
    """[P, N]: of each row's episode so far, for reward normalization. Learning carries them on."""

    @cached_property
    def observation_map(self) -> Rows:
        """The row map of the observations, once their time and row axes are merged."""
        starts = np.arange(self.rollout.horizon + 1)[:, None] * self.rows.size
        return (starts + self.rows[:, None]).reshape(len(self.rows), -1)

    def columns(self, position: int) -> slice:
        envs = self.rows.shape[1]
        return slice(position * envs, (position + 1) * envs)

    def real_steps(self, position: int) -> NDArray[np.bool_]:
        """Which of a member's steps, in the order [T, N], were steps at all."""
        return self.rollout.kinds[:-1, self.columns(position)].ravel() < IDLE

    def observations_of(self, position: int) -> NDArray[np.float32]:
        """The raw observations that a member acted on."""
        own, real = self.rollout.observations[:-1, self.columns(position)], self.real_steps(position)
        return own.reshape(len(real), own.shape[2])[slice(None) if real.all() else real]

    def inputs_sample(self, position: int, count: int) -> Inputs:
        """At most `count` of what a member read, with the features raw, spread over the steps."""
        rollout, real = self.rollout, np.flatnonzero(self.real_steps(position))
        places = self.observation_map[position, real if len(real) else slice(None)]
        chosen = places[np.linspace(0, len(places) - 1, min(count, len(places))).astype(np.int64)]
        index = np.divmod(chosen, self.rows.size)
        return Inputs(rollout.observations[index], rollout.frames.read(rollout.planes[index]), rollout.memory[index])
