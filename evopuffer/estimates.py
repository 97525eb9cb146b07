"""The mean of some samples with Student's 95% interval, Student's quantiles, and how estimates are written."""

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
    def of(cls, samples: Sequence[float], least_variance: float = 0.0) -> "Estimate":
        """`least_variance` is what the samples are known to vary by, through events too rare for them to show."""
        mean = statistics.fmean(samples) if samples else math.nan
        if len(samples) < 2:
            return cls(mean, math.inf, math.inf, (-math.inf, math.inf))
        deviation = statistics.stdev(samples)
        error = max(deviation, math.sqrt(least_variance)) / math.sqrt(len(samples))
        half_width = _inverse_student_cdf(0.975, len(samples)) * error
        return cls(mean, deviation, error, (mean - half_width, mean + half_width))


def student_quantile(z: float, samples: int) -> float:
    """Return the quantile of Student's t that has the same tail as the normal quantile `z`."""
    from scipy.special import ndtr

    return -_inverse_student_cdf(ndtr(-z), samples)


def format_estimate(mean: float, standard_error: float, digits: int = 4) -> str:
    """Write a mean, with its standard error if that is known."""
    error = f" ±{format_number(standard_error, 2)}" if math.isfinite(standard_error) else ""
    return format_number(mean, digits) + error


def format_interval(mean: float, interval: Sequence[float], digits: int = 4) -> str:
    low, high = (format_number(end, digits) for end in interval)
    return format_number(mean, digits) + (f" ({low} to {high})" if math.isfinite(interval[0]) else "")


def _inverse_student_cdf(probability: float, samples: int) -> float:
    # SciPy is imported late because that takes a fifth of a second, which the first update should not wait for.
    from scipy.special import stdtrit

    return float(stdtrit(max(samples - 1, 1), probability))
