"""The curriculum's gate, which decides when the population moves to another stage."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from pydantic import BaseModel, Field

from evopuffer.config.curriculum import CurriculumConfig, Stage
from evopuffer.curriculum.scores import MOST_EPISODES, SUCCESS_RATE, bounds, shows_success, successes, z_score
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.plateau import LearningCurve

Verdict = Literal["stay", "promote", "plateau", "step_limit", "demote"]

STAGE_MOVES: dict[Verdict, int] = {"stay": 0, "promote": 1, "plateau": 1, "step_limit": 1, "demote": -1}

_POPULATION = -1
# A stage is stuck while this fraction of its episodes get the lowest score that it has seen.
_STUCK_FRACTION = 0.9
# Below this rate of success, a harder stage would be hopeless, so neither a plateau nor the budget moves on to it.
_LEAST_SUCCESS_RATE = 0.3
# The first generations of a stage often gain nothing, and are no plateau.
_FEWEST_PLATEAU_POINTS = 6


@dataclass(frozen=True)
class GateResult:
    """The gate's assessment of one generation. docs/formats.md explains the fields."""

    mean: float
    lower_bound: float
    episodes: int
    threshold: float | None
    reads_success: bool
    passes: int
    failures: int
    is_stuck: bool
    stage_steps: int
    verdict: Verdict


class GateState(BaseModel):
    """The gate's record of the current stage."""

    entered: int = 0
    """The run's step count when the stage began."""
    passes: int = 0
    failures: int = 0
    unread: dict[int, list[float]] = Field(default_factory=dict)
    """Each member's episode scores wait here until every member has some."""
    evidence: dict[int, list[float]] = Field(default_factory=dict)
    """The scores of the latest generations in a row to reach the threshold, by member or under -1 for everyone."""
    curve: LearningCurve = Field(default_factory=LearningCurve)
    is_stuck: bool = False
    lowest: float | None = None
    """The lowest score on this stage."""
    mean: float | None = None
    """The mean of the latest scores that the gate has judged."""
    mean_before: float | None = None
    """The same, when the population was promoted to this stage."""
    extremes: tuple[float, float] | None = None
    """The lowest and the highest score of the whole run."""

    @property
    def has_successes(self) -> bool:
        return self.extremes is not None and shows_success(self.extremes)

    def without(self, members: Collection[int]) -> "GateState":
        """Drop some members' episodes, so that a child is never judged on those of the member that it replaced."""
        unread = {number: scores for number, scores in self.unread.items() if number not in members}
        evidence = {number: scores for number, scores in self.evidence.items() if number not in members}
        return self.model_copy(update={"unread": unread, "evidence": evidence})

    def after(self, verdict: Verdict, run_steps: int) -> "GateState":
        """Return the state in which the stage that the verdict leads to begins."""
        mean_before = self.mean if STAGE_MOVES[verdict] > 0 else None
        return GateState(entered=run_steps, mean_before=mean_before, extremes=self.extremes)


class Gate:
    """The gate keeps no state of its own, so every process and every resume decides alike."""

    def __init__(self, config: CurriculumConfig) -> None:
        self._config, self._stages = config, [] if config.ranges else config.resolved_stages()

    def read(
        self,
        state: GateState,
        stage_number: int,
        run_steps: int,
        progress: float,
        scores: Mapping[int, Sequence[float]],
    ) -> tuple[GateState, GateResult | None]:
        """Add the new scores of each member that has not diverged. The gate judges scores once all have some."""
        if not (self._stages and scores):
            return state, None
        state = state.model_copy(deep=True)
        state.unread = {n: [*state.unread.get(n, []), *new][-MOST_EPISODES:] for n, new in scores.items()}
        latest = state.unread if all(state.unread.values()) else {}
        if latest:
            state.unread = {}
            _note_scores(state, [score for own in latest.values() for score in own])

        stage, stages_left = self._stages[stage_number], len(self._stages) - 1 - stage_number
        reads_success = state.has_successes and stage.is_automatic and self._config.has_automatic_stages
        threshold = None if not stages_left else SUCCESS_RATE if reads_success else stage.threshold
        mean, bound, episodes = math.nan, math.nan, 0
        if latest:
            latest = self._contestants(latest)
            may_demote = stage_number > 0 and stage.demote_below is not None
            has_collapsed = may_demote and max(map(fmean, latest.values())) < (stage.demote_below or 0)
            if reads_success:
                latest = {key: successes(own) for key, own in latest.items()}
            bound, episodes = self._best_bound(state, latest, math.inf if threshold is None else threshold)
            best = Fitness.of(max(latest.values(), key=fmean))
            mean = best.mean
            state.curve.add(run_steps, best)
            state.passes = state.passes + 1 if threshold is not None and bound >= threshold else 0
            state.failures = state.failures + 1 if has_collapsed else 0
            state.is_stuck &= not state.evidence

        verdict = self._verdict(state, stage, stages_left, run_steps, progress)
        streaks, steps = (state.passes, state.failures), run_steps - state.entered
        return state, GateResult(
            mean, bound, episodes, threshold, reads_success, *streaks, state.is_stuck, steps, verdict
        )

    def _contestants(self, scores: dict[int, list[float]]) -> dict[int, list[float]]:
        if self._config.gate == "best":
            return scores
        fewest = min(map(len, scores.values()))
        return {_POPULATION: [score for own in scores.values() for score in own[:fewest]]}

    def _verdict(self, state: GateState, stage: Stage, stages_left: int, run_steps: int, progress: float) -> Verdict:
        steps, points = run_steps - state.entered, state.curve.points
        if state.passes >= self._config.patience:
            return "promote"
        if state.failures >= self._config.patience:
            return "demote"
        if stages_left and steps >= (stage.max_steps or math.inf):
            return "step_limit"
        if not (stages_left and stage.is_automatic and points):
            return "stay"
        if state.has_successes and points[-1][1] < _LEAST_SUCCESS_RATE:
            return "stay"
        if len(points) >= _FEWEST_PLATEAU_POINTS and not state.is_stuck and state.curve.has_gained(steps / 2) is False:
            return "plateau"
        # A stage that goes on gaining a little must leave each later one as many steps as it has had itself.
        return "step_limit" if steps * stages_left * progress >= run_steps * (1 - progress) else "stay"

    def _best_bound(self, state: GateState, latest: Mapping[int, list[float]], threshold: float) -> tuple[float, int]:
        """Update the evidence in `state`, and return the highest lower bound with the number of its episodes.

        Consecutive generations whose means reach the threshold join their episodes. Otherwise a task with few episodes
        in a generation could never be shown to be solved. A bound is never above the latest generation's own mean.
        """
        state.evidence = {
            key: (state.evidence.get(key, []) + scores)[-MOST_EPISODES:]
            for key, scores in latest.items()
            if fmean(scores) >= threshold
        }
        z = z_score(self._config.confidence, len(latest))
        joined = {key: state.evidence.get(key, scores) for key, scores in latest.items()}
        return max((min(bounds(own, z, threshold)[0], fmean(latest[key])), len(own)) for key, own in joined.items())


def _note_scores(state: GateState, scores: Sequence[float]) -> None:
    """Equal scores may also mean that a stage is solved, but then they are not below those of the stage before."""
    state.lowest = min(scores) if state.lowest is None else min(state.lowest, *scores)
    state.extremes = min(*scores, *(state.extremes or scores)), max(*scores, *(state.extremes or scores))
    state.mean = fmean(scores)
    is_lower = state.mean_before is None or state.lowest < state.mean_before
    state.is_stuck = is_lower and scores.count(state.lowest) >= _STUCK_FRACTION * len(scores)
