"""The observation and return normalizers of an island's members. Both learners keep them on the host."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from evopuffer.envs.buffers import DROPPED, IDLE, Rows
from evopuffer.jit import kernel
from evopuffer.networks.member import Model, Network
from evopuffer.networks.normalizer import Scaler, reward_scale
from evopuffer.networks.spec import Floats
from evopuffer.ppo.batches import moments_of
from evopuffer.ppo.outliers import with_observations
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.rollout import Trajectory

# More of a rollout's observations would hardly change the moments, and a device would have to send them.
_MOST_OBSERVATIONS = 2**15


class Normalizers:
    def __init__(self) -> None:
        self._running_returns: dict[int, NDArray[np.float64]] = {}
        """For each member, the discounted return so far of each episode that it learns from."""

    def load(self, models: Sequence[Model]) -> None:
        self._observations = [model.observation_moments for model in models]
        self._returns = [model.return_moments for model in models]
        scalers = [model.scaler for model in models]
        self.scaling = tuple(np.array(column, np.float32) for column in zip(*scalers, strict=True))
        """The fields of the members' Scalers, each with a first axis of members."""

    def models(self, networks: Sequence[Network]) -> list[Model]:
        return list(map(Model, networks, self._observations, self._returns))

    def normalize(self, member: int, observations: Floats) -> Floats:
        scaling = (array[member : member + 1] for array in self.scaling)
        return normalize_rows(np.arange(len(observations))[None], observations, *scaling)[0]

    def add_observations(self, member: int, observations: Floats, is_counted: NDArray[np.bool_]) -> None:
        if moments := self._observations[member]:
            self._observations[member] = moments = with_observations(moments, observations, is_counted)
            for array, row in zip(self.scaling, Scaler.of(moments, observations.shape[-1]), strict=True):
                array[member] = row

    def add_returns(self, member: int, steps: Trajectory, rules: ReturnRules, gamma: float) -> float:
        """Add a new rollout's returns, and return the scale of the rewards, which is 1 without a normalizer."""
        moments = self._returns[member]
        if moments is None:
            return 1.0
        rewards, is_real = rules.rewards(steps.rewards, steps.ended), steps.is_real
        carried = self._running_returns.setdefault(member, np.zeros(rewards.shape[1]))
        returns = running_returns(rewards, steps.ended, steps.kinds[:-1], float(gamma), carried)
        moments = moments.joined(moments_of(returns, is_real))
        scale = reward_scale(moments_of(rewards, is_real).mean.item(), moments)
        self._returns[member] = replace(moments, reward_scale=scale, value_offset=rules.rewards.value_offset(gamma))
        return scale

    def forget_episodes(self) -> None:
        self._running_returns.clear()

    def forget_returns(self) -> None:
        """Measure the scale of the returns anew."""
        self.forget_episodes()
        self._returns = [moments and replace(moments, count=0) for moments in self._returns]


def observed_columns(steps: Trajectory) -> slice:
    """Return the columns of a rollout whose observations are added to the normalizers."""
    return slice(None, None, -(-steps.rewards.size // _MOST_OBSERVATIONS))


@kernel
def normalize_rows(row_map: Rows, observations: Floats, shift: Floats, scale: Floats, clips: Floats) -> Floats:
    """Return each member's rows as [P, N, features], as its own `Scaler` would."""
    features = np.empty((row_map.shape[0], row_map.shape[1], shift.shape[1]), np.float32)
    for p in range(row_map.shape[0]):
        near, middle, far = clips[p, 0, 0], clips[p, 1, 0], clips[p, 2, 0]
        near_weight, middle_weight, far_weight = clips[p, 0, 1], clips[p, 1, 1], clips[p, 2, 1]
        for n in range(row_map.shape[1]):
            for i in range(shift.shape[1]):
                z = (observations[row_map[p, n], i] - shift[p, i]) * scale[p, i]
                features[p, n, i] = (
                    near_weight * min(max(z, -near), near)
                    + middle_weight * min(max(z, -middle), middle)
                    + far_weight * min(max(z, -far), far)
                )
    return features


@kernel
def running_returns(
    rewards: NDArray[np.float64],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    gamma: float,
    carried: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Compute R[t] = r[t] + gamma * R[t - 1], whose deviation scales the rewards. `carried` is updated in place."""
    returns = np.zeros(rewards.shape)
    for t in range(len(rewards)):
        for n in range(len(carried)):
            if kinds[t, n] < IDLE:
                returns[t, n] = rewards[t, n] + gamma * carried[n]
                carried[n] = 0.0 if ended[t, n] else returns[t, n]
            elif kinds[t, n] == DROPPED:
                carried[n] = 0.0
    return returns
