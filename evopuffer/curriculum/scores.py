"""What a curriculum reads from episode scores: successes, and confidence bounds on their mean."""

import math
from collections.abc import Collection, Sequence
from statistics import NormalDist, fmean

from evopuffer.pbt.fitness import Fitness

SUCCESS_RATE = 0.7
"""Without a threshold, a stage or the end of a range counts as learned at this rate of success."""

MOST_EPISODES = 1024
"""The most scores that are kept as evidence of one thing."""


def shows_success(scores: Collection[float]) -> bool:
    """Return whether scores tell success from failure: they lie from 0 to 1, and some are 0 or all are 1.

    A success may pay less than 1, as it does in MiniGrid. A dense return in that range is hardly ever exactly 0.
    """
    return 0 <= min(scores) <= max(scores) <= 1 and min(scores) in (0, 1)


def successes(scores: Sequence[float]) -> list[float]:
    return [float(score > 0) for score in scores]


def z_score(confidence: float, chances: int = 1) -> float:
    """Each of several tests is another chance of passing by luck, so the confidence gets Bonferroni's correction."""
    return -NormalDist().inv_cdf((1 - confidence) / chances) if confidence > 0.5 else 0.0


def bounds(scores: Sequence[float], z: float, threshold: float) -> tuple[float, float]:
    """Return Wilson's bounds for 0-or-1 scores, where a few successes have no variance, and otherwise Student's.

    Wilson's lower bound never reaches 1, so a threshold of 1 asks only that all episodes succeed.
    """
    mean = fmean(scores)
    if not z:
        return mean, mean
    if not set(scores) <= {0, 1} or threshold == 1:
        lower = Fitness.of(scores).lower_bound(z)
        return lower, 2 * mean - lower
    adjustment = z**2 / len(scores)
    centre, spread = mean + adjustment / 2, math.sqrt(adjustment * mean * (1 - mean) + adjustment**2 / 4)
    return (centre - spread) / (1 + adjustment), (centre + spread) / (1 + adjustment)
