"""The normalizers of a shape bucket's members, on the device.

networks/normalizer.py and ppo/outliers.py explain their rules.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.learners.torch.batching import DeviceLink
from evopuffer.networks.normalizer import (
    EPSILON,
    EPSILON_FRACTION,
    LEAST_REWARD_SCALE,
    SMALLEST_DEVIATION,
    Moments,
    Scaler,
)
from evopuffer.ppo.outliers import FENCE, FEWEST_IN_MODE, MODE_FRACTION, MODE_WIDTHS, SPREAD_QUANTILE


class DeviceMoments:
    def __init__(self, members: Sequence[Moments], link: DeviceLink) -> None:
        self._link, size = link, len(members[0].mean)
        self.packed = torch.zeros(len(members), 2 * size + 2, dtype=torch.float64, device=link.device)
        """Every field of each member's Moments. `unpacked` reads a copy of it on the host."""
        fields = self.packed.split([size, size, 1, 1], 1)
        self.mean, self.variance, self._count, self.reward_scale = fields

    def load(self, members: Sequence[Moments]) -> None:
        rows = [[*member.mean, *member.variance, member.count, member.reward_scale] for member in members]
        self.packed.copy_(self._link.to_device(np.array(rows, np.float64))[0])

    @staticmethod
    def unpacked(row: NDArray[np.float64], earlier: Moments) -> Moments:
        mean, variance = row[:-2].reshape(2, -1).copy()
        return replace(earlier, mean=mean, variance=variance, count=int(row[-2]), reward_scale=float(row[-1]))

    @property
    def deviation(self) -> Tensor:
        epsilon = EPSILON_FRACTION * self.variance
        return (self.variance + epsilon.clamp_(max=EPSILON)).sqrt_()

    def add(self, samples: Tensor, is_counted: Tensor) -> None:
        """`samples` is [P, n, columns], of which the first are tracked, and `is_counted` is [P, n]."""
        samples, is_counted = samples[..., : self.mean.shape[1]].double(), is_counted[..., None]
        count = is_counted.sum(1)
        mean = torch.where(is_counted, samples, 0).sum(1) / count.clamp(min=1)
        variance = torch.where(is_counted, samples - mean[:, None], 0).square_().sum(1) / count.clamp(min=1)
        self._count += count
        fraction, shift = count / self._count.clamp(min=1), mean - self.mean
        self.variance.lerp_(variance, fraction).add_(fraction * (1 - fraction) * shift.square())
        self.mean.addcmul_(fraction, shift)

    def without_outliers(self, samples: Tensor, is_counted: Tensor) -> Tensor:
        """Return `add`'s samples as they are to be counted."""
        readings, is_counted = samples[..., : self.mean.shape[1]].double(), is_counted[..., None]
        mean, deviation = self.mean[:, None], self.deviation[:, None]
        fence = FENCE * deviation * (deviation > SMALLEST_DEVIATION) * (self._count[:, None] > 0)
        last = (is_counted.sum(1, keepdim=True) - 1).clamp_(min=0).expand(-1, -1, readings.shape[2])

        median = torch.where(is_counted, readings, torch.inf).sort(dim=1).values.gather(1, last // 2)
        distances = torch.where(is_counted, readings - median, 0).abs_()
        ordered = distances.sort(dim=1, descending=True).values
        spread = ordered.gather(1, ((1 - SPREAD_QUANTILE) * (distances > 0).sum(1, keepdim=True)).long())
        stands_out = distances > FENCE * spread
        count = stands_out.sum(1, keepdim=True)
        usual, greatest = ordered.gather(1, count // 2), ordered[:, :1]
        is_mode = (greatest >= MODE_WIDTHS[0] * usual) & (greatest <= MODE_WIDTHS[1] * usual)
        is_mode &= count >= (MODE_FRACTION * (last + 1)).clamp_(min=FEWEST_IN_MODE)
        counted = torch.where(((readings - mean).abs() > fence) & stands_out & ~is_mode, median, readings)
        return torch.where(fence > 0, counted.clamp(mean - fence, mean + fence), counted)

    def update_reward_scale(self, mean_rewards: Tensor) -> None:
        scale = torch.maximum(self.deviation, LEAST_REWARD_SCALE * mean_rewards.abs())
        self.reward_scale.copy_(torch.where(scale > 0, scale, 1))

    def forget(self) -> None:
        self._count.zero_()


class DeviceNormalizers:
    """A normalizer that is switched off has no moments, in any member."""

    def __init__(
        self, observations: Sequence[Moments | None], returns: Sequence[Moments | None], size: int, link: DeviceLink
    ) -> None:
        self.observations, self.returns = (
            DeviceMoments(list(filter(None, moments)), link) if moments[0] else None
            for moments in (observations, returns)
        )
        self._shift = torch.zeros(len(observations), 1, size, device=link.device)
        self._scale = torch.ones_like(self._shift)
        # All members of a run compress their observations alike.
        self._terms = Scaler.of(observations[0], size).terms
        packed = [moments.packed for moments in (self.observations, self.returns) if moments]
        self.changed = [self._shift, self._scale, *packed]

    def load(self, observations: Sequence[Moments | None], returns: Sequence[Moments | None]) -> None:
        for moments, given in ((self.observations, observations), (self.returns, returns)):
            if moments:
                moments.load(list(filter(None, given)))
        self._refresh_scaling()

    def normalize(self, observations: Tensor) -> Tensor:
        """Map raw [P, n, features] to the networks' [P, features, n]."""
        if not self.observations:
            return observations.mT
        standardized = (observations - self._shift).mul_(self._scale)
        (limit, weight), *others = self._terms
        features = standardized.clamp(-limit, limit).mul_(weight)
        for limit, weight in others:
            features.add_(standardized.clamp(-limit, limit), alpha=weight)
        return features.mT

    def scale_rewards(self, rewards: Tensor) -> Tensor:
        if not self.returns:
            return rewards.float()
        return (rewards / self.returns.reward_scale[..., None]).float()

    def add_observations(self, observations: Tensor, is_counted: Tensor) -> None:
        if self.observations:
            self.observations.add(self.observations.without_outliers(observations, is_counted), is_counted)
            self._refresh_scaling()

    def _refresh_scaling(self) -> None:
        if moments := self.observations:
            deviation = moments.deviation
            self._shift[:, 0, : deviation.shape[1]] = moments.mean
            self._scale[:, 0, : deviation.shape[1]] = torch.where(deviation > SMALLEST_DEVIATION, 1 / deviation, 0)
