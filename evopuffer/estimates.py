"""The mean of some samples, with Student's 95% interval."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from evopuffer.text import format_number


class Estimate(NamedTuple):
    """With fewer than two samples, the spread and the interval are not finite."""

    mean: float
    standard_deviation: float
    standard_error: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Estimate":
        # The import takes a fifth of a second.
        from scipy.special import stdtrit

        mean = statistics.fmean(samples) if samples else math.nan
        if len(samples) < 2:
            return cls(mean, math.inf, math.inf, (-math.inf, math.inf))
        deviation = statistics.stdev(samples)
        error = deviation / math.sqrt(len(samples))
        half_width = float(stdtrit(len(samples) - 1, 0.975)) * error
        return cls(mean, deviation, error, (mean - half_width, mean + half_width))


def format_interval(mean: float, interval: Sequence[float], digits: int = 4) -> str:
    low, high = (format_number(end, digits) for end in interval)
    return format_number(mean, digits) + (f" ({low} to {high})" if math.isfinite(interval[0]) else "")
