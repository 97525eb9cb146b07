"""The state of an MLP policy that reads a frame stack or holds its actions. Training and saved policies share this.

A row of the state is zero at an episode's start, and is laid out as

    phase | the held raw action | for each earlier decision, newest first: its observation and its encoded action

The phase counts the steps since the last decision. Of each earlier observation, the networks read how far the present
one differs from it. That holds the same information as the frame itself, but a velocity is then one standardized input
and not the small difference of two.

It takes the place of an LSTM's state, and so is stored, cleared and sent between processes in the same way.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.spaces.actions import Head

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class History:
    """Arguments are [rows, columns], and may have more columns than are needed. Observations are raw."""

    head: Head
    observation_size: int
    """How many floats of an observation the actor reads."""
    critic_only_inputs: int
    frame_stack: int
    action_repeat: int

    @property
    def frame_size(self) -> int:
        return self.observation_size + self.head.size

    @property
    def added_inputs(self) -> int:
        return (self.frame_stack - 1) * self.frame_size

    @property
    def frames_start(self) -> int:
        return 1 + self.head.action_size

    @property
    def state_size(self) -> int:
        return self.frames_start + self.added_inputs

    def holds(self, state: Floats) -> NDArray[np.bool_]:
        """Return whether each row repeats its last action in the coming step."""
        return (state[..., 0] > 0) & (state[..., 0] < self.action_repeat)

    def features(self, observations: Floats, state: Floats) -> Floats:
        """Return the networks' raw inputs. The added ones precede the observation, so that they are standardized."""
        present, frames = self._present(observations), self._frames(state).copy()
        earlier = frames[..., : self.observation_size]
        earlier[:] = (present[:, None] - earlier) * (state[:, :1, None] > 0)
        added = frames.reshape(len(state), self.added_inputs)
        return np.concatenate([observations[:, : self.critic_only_inputs], added, present], axis=1)

    def step(self, observations: Floats, chosen: Floats, state: Floats) -> tuple[Floats, Floats]:
        """Return the raw actions to take, given those that the network has chosen, and the next state."""
        state, chosen = state[:, : self.state_size], chosen[:, : self.head.action_size]
        after = np.ones_like(state)
        after[:, 1 : self.frames_start] = chosen
        if self.frame_stack > 1:
            present, frames = self._present(observations), np.roll(self._frames(state), 1, axis=1)
            # An episode's first observation also stands for those before it.
            is_first = state[:, 0] == 0
            frames[is_first, :, : self.observation_size] = present[is_first, None]
            frames[:, 0] = np.concatenate([present, self.head.encoded(chosen)], axis=1)
            after[:, self.frames_start :] = frames.reshape(len(state), self.added_inputs)
        holds = self.holds(state)
        after[holds] = state[holds]
        after[holds, 0] += 1
        return after[:, 1 : self.frames_start], after

    def _present(self, observations: Floats) -> Floats:
        return observations[:, self.critic_only_inputs : self.critic_only_inputs + self.observation_size]

    def _frames(self, state: Floats) -> Floats:
        return state[:, self.frames_start : self.state_size].reshape(len(state), self.frame_stack - 1, self.frame_size)
