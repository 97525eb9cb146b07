"""The curriculum's gate: when the population moves to another stage."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import Literal

from evopuffer.checkpoint.progress import GateState, Progress
from evopuffer.config.curriculum import CurriculumConfig
from evopuffer.evolution.selection import Fitness

Verdict = Literal["stay", "promote", "step_limit", "demote"]
_MOVES: dict[Verdict, int] = {"stay": 0, "promote": 1, "step_limit": 1, "demote": -1}
_POPULATION = -1
_MOST_EVIDENCE = 1024


@dataclass(frozen=True)
class Reading:
    """What the gate made of one generation. docs/curriculum.md explains the fields."""

    mean: float
    lower_bound: float
    episodes: int
    threshold: float | None
    passes: int
    failures: int
    stage_steps: int
    verdict: Verdict


class Gate:
    """All of its state is in the progress, so every process and every resume decides alike."""

    def __init__(self, config: CurriculumConfig, progress: Progress) -> None:
        self._config, self._course, self._progress = config, config.course(), progress

    @property
    def is_at_final_stage(self) -> bool:
        """As a run without a curriculum always is."""
        return self._progress.stage >= len(self._course) - 1

    def read(self, scores: Mapping[int, Sequence[float]]) -> Reading | None:
        """`scores` are the new episodes of each member that has not diverged. Nothing is judged until all have some."""
        if not (self._course and scores):
            return None
        state, stage = self._progress.gate, self._course[self._progress.stage]
        threshold = None if self.is_at_final_stage else stage.threshold
        state.unread = {n: [*state.unread.get(n, []), *own][-_MOST_EVIDENCE:] for n, own in scores.items()}
        mean, bound, episodes = math.nan, math.nan, 0
        if all((groups := state.unread).values()):
            if self._config.gate == "mean":
                fewest = min(map(len, groups.values()))
                groups = {_POPULATION: [score for own in groups.values() for score in own[:fewest]]}
            bound, episodes = self._best_bound(groups, math.inf if threshold is None else threshold)
            mean, state.unread = max(map(fmean, groups.values())), {}
            collapsed = self._progress.stage > 0 and stage.demote_below is not None and mean < stage.demote_below
            state.passes = state.passes + 1 if threshold is not None and bound >= threshold else 0
            state.failures = state.failures + 1 if collapsed else 0
        steps = self._progress.steps - state.entered
        verdict: Verdict = "stay"
        if state.passes >= self._config.patience:
            verdict = "promote"
        elif state.failures >= self._config.patience:
            verdict = "demote"
        elif not self.is_at_final_stage and steps >= (stage.max_steps or math.inf):
            verdict = "step_limit"
        return Reading(mean, bound, episodes, threshold, state.passes, state.failures, steps, verdict)

    def forget(self, members: Collection[int]) -> None:
        """A child is never judged on the episodes of the member that it replaced."""
        for number in members:
            self._progress.gate.evidence.pop(number, None)
            self._progress.gate.unread.pop(number, None)

    def move(self, verdict: Verdict) -> bool:
        """Nothing that was measured on one stage is carried to another."""
        progress = self._progress
        if not _MOVES[verdict]:
            return False
        progress.stage += _MOVES[verdict]
        progress.gate, progress.fitness = GateState(entered=progress.steps), {}
        return True

    def _best_bound(self, groups: Mapping[int, list[float]], threshold: float) -> tuple[float, int]:
        """The highest lower bound, and its episodes.

        Generations in a row whose means reach the threshold pool their episodes, or a task with few episodes in each
        could never be shown to be solved. A bound is never above the latest generation's own mean.
        """
        state, confidence = self._progress.gate, self._config.confidence
        state.evidence = {
            key: (state.evidence.get(key, []) + own)[-_MOST_EVIDENCE:]
            for key, own in groups.items()
            if fmean(own) >= threshold
        }
        # Each member is another chance for luck to pass (Bonferroni's correction).
        errors = -NormalDist().inv_cdf((1 - confidence) / len(groups)) if confidence > 0.5 else 0.0
        pools = {key: state.evidence.get(key, own) for key, own in groups.items()}
        return max(
            (min(_lower_bound(pools[key], errors, threshold), fmean(groups[key])), len(pools[key])) for key in pools
        )


def _lower_bound(scores: Sequence[float], errors: float, threshold: float) -> float:
    """Wilson's for successes and failures, where a few successes in a row have no spread; otherwise Student's.

    No number of episodes lifts Wilson's to 1, so a threshold of 1 asks only that all succeed.
    """
    if not errors:
        return fmean(scores)
    if not set(scores) <= {0, 1} or threshold == 1:
        return Fitness.of(scores).lower_bound(errors)
    rate, slack = fmean(scores), errors**2 / len(scores)
    return (rate + slack / 2 - math.sqrt(slack * rate * (1 - rate) + slack**2 / 4)) / (1 + slack)
