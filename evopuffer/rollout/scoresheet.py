"""What each agent has scored in the episode in flight, and what that makes for a team."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from evopuffer.rollout.episodes import Scoring
from evopuffer.sources.batch import Buffers, Rows
from evopuffer.spaces.roster import Roster

Scores = NDArray[np.float64]
Reduction = Literal["sum", "mean", "min", "max"]


class Scoresheet:
    """NaN stands for no value: an agent that has neither acted nor been paid, or an entry that `info` has not had."""

    def __init__(self, roster: Roster, scorings: Sequence[Scoring], reduction: Reduction, buffers: Buffers) -> None:
        self._size, self._scorings, self._reduction, self._buffers = roster.size, scorings, reduction, buffers
        self._groups = [roster.is_in(group) for group in roster.codecs]
        self._returns = np.full(buffers.shape.rows, np.nan)
        self._reported = np.full((len(scorings), buffers.shape.rows), np.nan)

    def clear(self, rows: Rows) -> None:
        self._returns[rows] = self._reported[:, rows] = np.nan

    def add(self, rows: Rows, acted: NDArray[np.bool_]) -> None:
        """The step that these rows have just taken."""
        rewards, so_far = self._buffers.raw_rewards[rows], self._returns[rows]
        self._returns[rows] = np.where(np.isnan(so_far), np.where(acted | (rewards != 0), 0, np.nan), so_far) + rewards
        for scoring, own in zip(self._scorings, self._reported, strict=True):
            if scoring.info_key:
                own[rows] = scoring.including(own[rows], self._buffers.reported[rows, scoring.column])

    def team_returns(self, rows: Rows, team: NDArray[np.bool_] | bool) -> Scores:
        """For each env copy that `rows` make up. `team` is [copies, agents], and may be broadcast."""
        return _reduced(self._returns[rows].reshape(-1, self._size), team, self._reduction)

    def results(self, rows: Rows, team: NDArray[np.bool_] | bool = True) -> Scores:
        """A line for each scoring, and then one for each group's return. An entry of `info` is the agents' mean."""
        scores = [
            _reduced(own[rows].reshape(-1, self._size), team, "mean")
            if scoring.info_key
            else np.nan_to_num(self.team_returns(rows, team))
            for scoring, own in zip(self._scorings, self._reported, strict=True)
        ]
        return np.array([*scores, *(self.team_returns(rows, group & team) for group in self._groups)])


def _reduced(scores: Scores, counted: NDArray[np.bool_] | bool, reduction: Reduction) -> Scores:
    scores = np.where(counted, scores, np.nan)
    if reduction in ("min", "max"):
        return (np.fmin if reduction == "min" else np.fmax).reduce(scores, axis=1)
    present = np.count_nonzero(~np.isnan(scores), axis=1)
    return np.where(present, np.nansum(scores, axis=1) / (np.maximum(present, 1) if reduction == "mean" else 1), np.nan)
