"""Takes a run through its curriculum: it reads each generation's scores, and moves the stage or the ranges."""

import math
from collections import defaultdict
from dataclasses import replace
from statistics import fmean

from evopuffer.callbacks import StageChange
from evopuffer.config.schema import Config
from evopuffer.curriculum.gate import STAGE_MOVES, Gate, GateResult, Verdict
from evopuffer.curriculum.ranges import Ranges
from evopuffer.curriculum.reviews import updated_success_rates
from evopuffer.pbt.exploration import with_renewed_exploration
from evopuffer.pbt.plateau import LearningCurve
from evopuffer.run.measuring import Measurements
from evopuffer.run.population import Population
from evopuffer.run.validation import Validator
from evopuffer.storage.state import RunState


class Stages:
    """Only the main process uses this."""

    def __init__(self, config: Config, state: RunState, population: Population, validator: Validator) -> None:
        self._config, self._state, self._population, self._validator = config, state, population, validator
        self._gate = Gate(config.curriculum)
        self._verdict: Verdict = "stay"

    def read(self, measurements: Measurements, progress: float) -> GateResult | None:
        """Add a generation's scores to the evidence. Nothing moves until another generation is sure to follow."""
        state, config = self._state, self._config
        measured = {number: own for number, own in measurements.episodes.items() if own.scores}
        scores = {number: own.gate_scores for number, own in measured.items()}
        state.gate, reading = self._gate.read(state.gate, state.stage, state.steps, progress, scores)
        self._verdict = reading.verdict if reading else "stay"

        by_place = defaultdict(list)
        for own in measured.values():
            for variant, score in own.variant_scores:
                by_place[variant - 1].append(score)
        if config.curriculum.ranges:
            Ranges(config.curriculum, state.range_ends).add(by_place)
        elif state.gate.has_successes:
            # The others may be trying a poor recipe.
            by_place[state.stage] = max((own for own in scores.values() if own), key=fmean, default=[])
            state.success_rates = updated_success_rates(state.success_rates, by_place)

        if reading and config.fitness.minimize and not config.curriculum.info_key:
            # Such a gate has no thresholds, and shows the cost.
            return replace(reading, mean=-reading.mean, lower_bound=math.nan)
        return reading

    def move(self, entropy: float | None) -> StageChange | None:
        """Act on the evidence, after selection. `entropy` is that of the fittest member's latest actions."""
        state, population, move = self._state, self._population, STAGE_MOVES[self._verdict]
        if entropy is not None and (move > 0 or (state.gate.is_stuck and state.stage)):
            population.members = [
                with_renewed_exploration(member, entropy, self._config.network) for member in population.members
            ]
        has_moved, has_grown = Ranges(self._config.curriculum, state.range_ends).move()
        if move or has_moved:
            # Scores from before and after cannot be compared.
            state.best = None
            self._validator.forget(population.kept)
        if has_grown:
            # Fitness stays level while the task gets harder, and that is neither a stall nor a plateau.
            state.curve = LearningCurve()
            for island in state.search.islands:
                island.curve = []
        if not move:
            return None
        state.stage += move
        state.gate, state.fitness = state.gate.after(self._verdict, state.steps), {}
        state.env_statistics, state.curve, state.violation_rates = {}, LearningCurve(), {}
        state.search.forget_fitness()
        return StageChange(state.stage, self._verdict)
