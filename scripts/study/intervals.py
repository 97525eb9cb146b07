"""Means and 95% intervals over seeds. A sample is each task's values, one for each seed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float
    """Half of the interval. With a single seed it is NaN."""


def aggregate(tasks: Sequence[Sequence[float]]) -> Estimate:
    """The mean of the tasks' means, each task counting the same.

    The tasks are taken as given, and the seeds as drawn. The interval is Student's, with Welch and Satterthwaite's
    degrees of freedom: with 3 seeds, a bootstrap's would be far too narrow.
    """
    mean = float(np.mean([np.mean(values) for values in tasks]))
    counts = np.array([len(values) for values in tasks])
    if counts.min() < 2:
        return Estimate(mean, math.nan)
    variances = np.array([np.var(values, ddof=1) for values in tasks]) / counts
    if not variances.any():
        return Estimate(mean, 0.0)
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    return Estimate(mean, float(stats.t.ppf(0.975, freedom)) * math.sqrt(variances.sum()) / len(tasks))
