"""Normalizes observations and rewards by their running means and variances.

An observation's tail is compressed by a sum of clips, and not by a logarithm. ReLU layers compute that exactly, so the
AgileRL export still acts alike.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.networks.spec import Floats

EPSILON = 1e-8

# A standardized observation z becomes the sum of weight * clip(z, -limit, limit) over these (limit, weight) pairs. It
# stays as it is up to 5, and then grows ever more slowly to about 11, so that the values in a heavy tail still differ.
_COMPRESSION = ((5.0, 15 / 16), (50.0, 15 / 256), (1000.0, 1 / 256))
_CLIPPING = ((10.0, 1.0), (0.0, 0.0), (0.0, 0.0))
_IDENTITY = ((math.inf, 1.0), (0.0, 0.0), (0.0, 0.0))

# Rewards that never vary have no deviation, and are divided by this fraction of their mean.
LEAST_REWARD_SCALE = 0.2

# The epsilon is never more than this fraction of a variance, so that tiny numbers are scaled up like any others.
EPSILON_FRACTION = 0.01

# A feature that varies less than this is constant, apart from a simulator's rounding errors.
SMALLEST_DEVIATION = 1e-12


@dataclass(frozen=True)
class Moments:
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    count: int
    reward_scale: float = 1.0
    """In the moments of returns, what the latest update divided the rewards by. It is the unit of the values."""
    value_offset: float = 0.0
    """In the moments of returns, how much of a value the centring of the rewards has taken away."""
    compresses: bool = True
    """Whether the network was trained on compressed observations. If not, it reads them clipped to 10."""

    @property
    def deviation(self) -> NDArray[np.float64]:
        return np.sqrt(self.variance + np.minimum(EPSILON, EPSILON_FRACTION * self.variance))

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(np.zeros(size), np.ones(size), 0)

    def joined(self, batch: "Moments") -> "Moments":
        """Return these moments updated with the first columns of a batch's (Chan, Golub and LeVeque, 1979)."""
        if not batch.count:
            return self
        mean, variance = batch.mean[: len(self.mean)], batch.variance[: len(self.mean)]
        count = self.count + batch.count
        fraction = batch.count / count
        shift = mean - self.mean
        pooled = (1 - fraction) * self.variance + fraction * variance + fraction * (1 - fraction) * shift**2
        return replace(self, mean=self.mean + fraction * shift, variance=pooled, count=count)


class Scaler(NamedTuple):
    """A scaler standardizes to `z = (x - shift) * scale`, and returns the sum of `weight * clip(z, -limit, limit)`."""

    shift: Floats
    scale: Floats
    clips: Floats
    """[3, 2]: the limit and the weight of each term."""

    @classmethod
    def of(cls, moments: Moments | None, size: int) -> Self:
        """Return a scaler that standardizes the first columns by `moments`, or changes nothing if they are None."""
        shift, scale = np.zeros(size, np.float32), np.ones(size, np.float32)
        if moments is None:
            return cls(shift, scale, np.array(_IDENTITY, np.float32))
        shift[: len(moments.mean)] = moments.mean
        # The network has learned nothing about a feature that has never varied, so such a feature is ignored.
        deviation = moments.deviation
        scale[: len(moments.mean)] = 1 / np.where(deviation > SMALLEST_DEVIATION, deviation, np.inf)
        return cls(shift, scale, np.array(_COMPRESSION if moments.compresses else _CLIPPING, np.float32))

    @property
    def terms(self) -> list[tuple[float, float]]:
        """The limit and the weight of each term that adds something."""
        return [(limit, weight) for limit, weight in self.clips.tolist() if weight]

    def __call__(self, observations: Floats) -> Floats:
        with np.errstate(over="ignore"):
            standardized = (observations - self.shift) * self.scale
        return np.sum([weight * standardized.clip(-limit, limit) for limit, weight in self.terms], axis=0)


def reward_scale(mean_reward: float, returns: Moments) -> float:
    """Return the standard deviation of the discounted return, by which an update divides all of its rewards."""
    return max(returns.deviation.item(), LEAST_REWARD_SCALE * abs(mean_reward)) or 1.0


class RunningMean:
    """The mean of the finite values added so far. It is NaN until there is one."""

    def __init__(self) -> None:
        self._total, self._count = 0.0, 0

    def add(self, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            self._total, self._count = self._total + value, self._count + 1

    @property
    def value(self) -> float:
        return self._total / self._count if self._count else math.nan
