"""Running means and variances, and the scaling that they define."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.network import Floats

_EPSILON = 1e-8
_LIMIT = 10.0


@dataclass(frozen=True)
class Moments:
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]
    count: int

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(np.zeros(size), np.ones(size), 0)

    def including(self, samples: NDArray[Any]) -> "Moments":
        """These moments with the first columns of more samples added (Chan, Golub and LeVeque, 1979)."""
        if not len(samples):
            return self
        # With few features, reducing along contiguous memory is several times faster.
        columns = np.ascontiguousarray(samples.T[: len(self.mean)], np.float64)
        mean = columns.mean(axis=1)
        variance = np.square(columns - mean[:, None]).mean(axis=1)
        count = self.count + len(samples)
        share, shift = len(samples) / count, mean - self.mean
        pooled = (1 - share) * self.variance + share * variance + share * (1 - share) * shift**2
        return Moments(self.mean + share * shift, pooled, count)


@dataclass(frozen=True)
class Scaler:
    """`clip((x - shift) * scale, -limit, limit)`"""

    shift: Floats
    scale: Floats
    limit: float

    @classmethod
    def of(cls, moments: Moments | None, size: int) -> Self:
        """The scaler that standardizes the first columns by `moments`; without them, one that changes nothing."""
        shift, scale = np.zeros(size, np.float32), np.ones(size, np.float32)
        if moments is None:
            return cls(shift, scale, np.inf)
        shift[: len(moments.mean)] = moments.mean
        scale[: len(moments.mean)] = 1 / np.sqrt(moments.variance + _EPSILON)
        return cls(shift, scale, _LIMIT)

    def __call__(self, observations: Floats) -> Floats:
        return np.clip((observations - self.shift) * self.scale, -self.limit, self.limit)


def scaled_rewards(rewards: NDArray[np.float64], returns: Moments) -> NDArray[np.float64]:
    """Rewards over the deviation of the discounted return. Shifting them too would change the task."""
    return np.clip(rewards / np.sqrt(returns.variance + _EPSILON), -_LIMIT, _LIMIT)
