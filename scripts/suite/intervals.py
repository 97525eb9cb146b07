"""Estimates over seeds, with 95% intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from evopuffer import estimates

_RESAMPLES = 5000

Scores = Sequence[Sequence[float]]
"""Each task has one score for each of its seeds."""


class Estimate(NamedTuple):
    value: float
    low: float = math.nan
    high: float = math.nan
    """With a single seed, both ends of the interval are NaN."""


def mean_estimate(values: Sequence[float]) -> Estimate:
    """Return one task's mean with Student's interval. Over so few seeds, a bootstrap's would be far too narrow."""
    estimate = estimates.Estimate.of(values)
    return Estimate(estimate.mean, *estimate.interval) if len(values) > 1 else Estimate(estimate.mean)


def iqm(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the interquartile mean along the last axis: the mean of all but the best and worst quarter."""
    return stats.trim_mean(scores, 0.25, axis=-1)


def iqm_estimate(scores: Scores, baseline: Scores | None = None) -> Estimate:
    """Return the IQM of all runs, less the baseline's, with a stratified bootstrap interval (Agarwal et al., 2021).

    Seeds are resampled within each task. The baseline has the same seeds in the same order, and gets the same draws.
    """
    counts, rng = [len(task) for task in scores], np.random.default_rng(0)
    starts = np.cumsum([0, *counts[:-1]])
    draws = np.hstack([start + rng.integers(n, size=(_RESAMPLES, n)) for start, n in zip(starts, counts, strict=True)])
    own_scores = np.concatenate(scores)
    other_scores = np.zeros_like(own_scores) if baseline is None else np.concatenate(baseline)
    value = float(iqm(own_scores) - iqm(other_scores))
    if min(counts) < 2:
        return Estimate(value)
    return Estimate(value, *np.quantile(iqm(own_scores[draws]) - iqm(other_scores[draws]), [0.025, 0.975]).tolist())
