"""Elo ratings from the results of matches, by the model of Bradley and Terry (1952)."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, variance
from typing import NamedTuple

import numpy as np

from evopuffer.evolution.selection import Fitness

# A lead of 400 points is odds of 10 to 1.
_POINTS = 400 / math.log(10)
# Before its matches, a member is taken to be within about this of the newest past winner. Without that, one that won
# every match would have no finite rating.
_PRIOR_DEVIATION = 400


class Match(NamedTuple):
    player: int
    opponent: int
    outcome: float
    """1 if the player won, 0.5 for a draw."""


def ratings(matches: Sequence[Match], members: int, anchors: Sequence[float]) -> list[Fitness]:
    """The most probable ones, of players 0 to `members` - 1. The players after those have the ratings `anchors`.

    An error is that of one rating given the others, so it leaves out what would move all members alike.
    """
    strengths = np.array([anchors[-1]] * members + list(anchors)) / _POINTS
    centre, firmness = anchors[-1] / _POINTS, (_POINTS / _PRIOR_DEVIATION) ** 2
    signs, outcomes = np.zeros((len(matches), len(strengths))), np.array([match.outcome for match in matches])
    for line, match in zip(signs, matches, strict=True):
        line[match.player], line[match.opponent] = 1, -1
    free = signs[:, :members]
    for _ in range(200):
        expected = 0.5 + 0.5 * np.tanh(signs @ strengths / 2)
        slope = free.T @ (outcomes - expected) - firmness * (strengths[:members] - centre)
        curvature = (free.T * (expected * (1 - expected))) @ free + firmness * np.eye(members)
        # Newton's method, held back where it could overshoot.
        step = np.linalg.solve(curvature, slope)
        strengths[:members] += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-9:
            break
    errors, counts = _POINTS / np.sqrt(np.diag(curvature)), np.abs(free).sum(axis=0)
    return [Fitness(float(_POINTS * strengths[n]), float(errors[n]), int(counts[n])) for n in range(members)]


def entry_rating(fitness: Mapping[int, Fitness], best: int) -> float:
    """The best's rating, drawn toward the mean by as much of the spread as is noise.

    It anchors later ratings, which would otherwise climb by the luck of each generation's winner.
    """
    known = [each for each in fitness.values() if each.known]
    means = [each.mean for each in known]
    if len(known) < 2 or not (spread := variance(means)):
        return fitness[best].mean
    signal = max(1 - fmean(each.standard_error**2 for each in known) / spread, 0)
    return fmean(means) + signal * (fitness[best].mean - fmean(means))
