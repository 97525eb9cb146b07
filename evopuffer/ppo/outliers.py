"""Adds observations to a normalizer's moments in such a way that outliers cannot ruin them.

A reading is an outlier if it lies beyond FENCE deviations of the running mean, and also stands out of its own batch.
It then counts as the batch's median. Any other reading beyond the fence counts as if it were on it, so the moments
follow a feature whose range has really grown, by a bounded factor in each update.

Readings that stand out are no outliers if they form a second mode, as the speeds of an object that mostly rests do.
"""

import numpy as np
from numpy.typing import NDArray

from evopuffer.jit import kernel
from evopuffer.networks.normalizer import SMALLEST_DEVIATION, Moments
from evopuffer.networks.spec import Floats
from evopuffer.ppo.batches import moments_of

FENCE = 10.0
SPREAD_QUANTILE = 0.75
"""A batch's spread is this quantile of the distances from its median. Distances of 0 are left out, so that a flag
which is seldom set is no outlier."""
MODE_FRACTION, FEWEST_IN_MODE = 0.02, 4
MODE_WIDTHS = 1.1, 10.0
"""In a second mode, the greatest distance is between these multiples of the median one. A marker of a missing value
is narrower than that, and a heavy tail is wider."""


def with_observations(moments: Moments, observations: Floats, is_counted: NDArray[np.bool_]) -> Moments:
    """Return the moments with the counted rows added. `observations` has one more axis than `is_counted`."""
    batch, deviation = moments_of(observations, is_counted), moments.deviation
    # There is no fence until a feature has varied. Every new value is then compared with its batch alone.
    fence = FENCE * deviation * (deviation > SMALLEST_DEVIATION) * (moments.count > 0)
    rows = observations.reshape(is_counted.size, observations.shape[-1])
    columns = np.flatnonzero(_crosses_fence(rows, is_counted.ravel(), moments.mean, fence))
    if len(columns):
        readings = rows[:, columns][is_counted.ravel()].T.astype(np.float64, order="C")
        counted = _without_outliers(readings, moments.mean[columns, None], fence[columns, None])
        batch.mean[columns], batch.variance[columns] = counted.mean(axis=1), counted.var(axis=1)
    return moments.joined(batch)


def _without_outliers(
    readings: NDArray[np.float64], mean: NDArray[np.float64], fence: NDArray[np.float64]
) -> NDArray[np.float64]:
    """`readings` is [features, n], and the other arguments are columns."""
    last = readings.shape[1] - 1
    median = np.sort(readings)[:, last // 2, None]
    distances = np.abs(readings - median)
    ordered = np.sort(distances)

    def nth_greatest(n: NDArray[np.number]) -> NDArray[np.float64]:
        return np.take_along_axis(ordered, last - n.astype(np.int64), axis=1)

    spread = nth_greatest((1 - SPREAD_QUANTILE) * np.count_nonzero(distances, axis=1, keepdims=True))
    stands_out = distances > FENCE * spread
    count = stands_out.sum(axis=1, keepdims=True)
    usual, greatest = nth_greatest(count // 2), ordered[:, -1:]
    is_mode = (greatest >= MODE_WIDTHS[0] * usual) & (greatest <= MODE_WIDTHS[1] * usual)
    is_mode &= count >= max(MODE_FRACTION * (last + 1), FEWEST_IN_MODE)
    counted = np.where((np.abs(readings - mean) > fence) & stands_out & ~is_mode, median, readings)
    return np.where(fence > 0, counted.clip(mean - fence, mean + fence), counted)


@kernel
def _crosses_fence(
    rows: Floats, is_counted: NDArray[np.bool_], mean: NDArray[np.float64], fence: NDArray[np.float64]
) -> NDArray[np.bool_]:
    crosses = np.zeros(len(mean), np.bool_)
    for n in range(len(rows)):
        if is_counted[n]:
            for i in range(len(mean)):
                crosses[i] |= abs(rows[n, i] - mean[i]) > fence[i]
    return crosses
