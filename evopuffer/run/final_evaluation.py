"""The greedy episodes that settle a run: they confirm a target, pick the winner, and score it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.networks.member import Member
from evopuffer.pbt.fitness import Fitness
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.budget import FINALISTS, Budget, EpisodeQuota
from evopuffer.run.distributed import MAIN, Cluster, exchange_by_member
from evopuffer.run.league import League
from evopuffer.run.rank_trainer import RankTrainer
from evopuffer.seeding import Stream

# A fitness may lie this many standard errors below the target and still be tried, since greedy play tends to beat it.
_ATTEMPT_MARGIN = 2.0
# The fresh episodes' mean has to lie this many standard errors above it. That is 99%, since a run tries several times.
_CONFIDENCE = 2.326
# One attempt may take this fraction of the budget. If fewer episodes than asked for fit, it is judged on those.
_ATTEMPT_FRACTION = 0.1
TIME_FRACTION = 0.25
"""Under `max_seconds`, the fraction of the time left that an evaluation may take if others have yet to follow it."""


class Pick(NamedTuple):
    winner: int
    finalists: dict[int, Fitness]
    """The greedy returns or ratings that the winner was picked by. There are none if it had no rival."""
    steps: int = 0


class FinalEvaluation:
    def __init__(
        self, config: Config, cluster: Cluster, budget: Budget, trainer: RankTrainer, league: League | None
    ) -> None:
        self._config, self._cluster, self._budget, self._trainer = config, cluster, budget, trainer
        self._state, self._clock = budget.run_state, trainer.vec_env.clock
        self._rated_league = league if config.agents.is_rated else None

    def try_target(self, best: int, fitness: Fitness, everyone: Sequence[Member]) -> tuple[float | None, int]:
        """Play the best member if it may have reached the target. Return its lower bound if it has, and the steps."""
        target, error = self._config.target, fitness.standard_error
        if target is None or fitness.mean + (_ATTEMPT_MARGIN * error if math.isfinite(error) else 0) < target:
            return None, 0
        self._begin("confirming the target", TIME_FRACTION)
        attempt = (
            self._lower_bound(everyone[self._state.numbers.index(best)], target) if self._cluster.is_main else None
        )
        bound, steps = self._cluster.exchange(attempt)[MAIN]
        return bound if bound >= target else None, steps

    def pick(self, everyone: Sequence[Member]) -> Pick:
        """Choose the winner among the fittest members, by greedy episodes on shared seeds."""
        state = self._state
        if self._budget.has_reached_target:
            return Pick(state.leader, {})
        if len(state.fitness) < 2 or state.fitness_is_from_callback:
            return Pick(next(iter(state.fitness), state.leader), {})
        if not self._config.fitness.pick_episodes:
            is_leaders = self._config.pools and state.leader in state.fitness
            return Pick(state.leader if is_leaders else next(iter(state.fitness)), {})
        fittest, quota = list(state.fitness)[:FINALISTS], self._budget.pick(len(state.numbers))
        own_finalists = [member for member in self._trainer.members if member.number in fittest]
        self._begin("picking the winner", TIME_FRACTION)
        if self._rated_league:
            fitness, measured = self._rated_league.rate(everyone, own_finalists, quota, Stream.PICK)
            steps = sum(measurement.evaluation_steps for measurement in measured.values())
        else:
            results = self._trainer.evaluate(own_finalists, quota, Stream.PICK) if own_finalists else {}
            outcomes = {
                number: [result.returns, result.steps, _is_too_short(result)] for number, result in results.items()
            }
            shared = exchange_by_member(self._cluster, outcomes)
            steps = sum(member_steps for _, member_steps, _ in shared.values())
            if any(is_too_short for *_, is_too_short in shared.values()):
                return Pick(fittest[0], {}, steps)
            fitness = {number: Fitness.of(returns) for number, (returns, *_) in shared.items()}
        finalists = {number: fitness[number] for number in fittest}
        # Of equals, `max` takes the first, which has the better fitness.
        return Pick(max(finalists, key=lambda n: np.nan_to_num(finalists[n].mean, nan=-np.inf)), finalists, steps)

    def rematch(self, earlier: Member, newer: Member) -> tuple[Fitness, Fitness] | None:
        """Score an earlier ending's winner and the new pick on shared seeds, or return None if they are the same.

        Like the winner's score, these episodes are outside the budget of steps.
        """
        if _has_same_weights(earlier, newer):
            return None
        fitness = self._config.fitness
        quota = EpisodeQuota(max(fitness.score_episodes, fitness.pick_episodes), self._budget.score_cap)
        if self._rated_league:
            self._begin("playing against the earlier winner", TIME_FRACTION)
            margins = self._rated_league.head_to_head(newer, earlier, quota, Stream.REMATCH).margins
            return Fitness.of([-margin for margin in margins]), Fitness.of(margins)
        results = []
        # The two get as much time each as the winner's score will.
        for member, time_fraction in ((earlier, 1 / 3), (newer, 1 / 2)):
            self._begin("comparing with the earlier winner", time_fraction)
            results.append(self._trainer.evaluate([member], quota, Stream.REMATCH)[member.number])
        common = 0 if any(map(_is_too_short, results)) else min(len(result.returns) for result in results)
        return Fitness.of(results[0].returns[:common]), Fitness.of(results[1].returns[:common])

    def score(self, winner: Member) -> EvaluationResult:
        """Play the winner on seeds of their own, so that its score is free of the luck that picked it."""
        quota = EpisodeQuota(self._config.fitness.score_episodes, self._budget.score_cap)
        self._begin("scoring the winner", 1)
        return self._trainer.with_scores_only(
            self._trainer.evaluate([winner], quota, Stream.SCORE)[winner.number], quota
        )

    def _begin(self, phase: str, time_fraction: float) -> None:
        deadline = self._budget.evaluation_deadline(self._clock.seconds, time_fraction)
        self._clock.begin(phase, self._state.steps, deadline)

    def _lower_bound(self, member: Member, target: float) -> tuple[float, int]:
        """Return a lower bound of the member's mean, and the steps spent. It plays in waves, so a failure is cheap."""
        env, budget, wanted = self._config.env, self._budget, self._config.fitness.target_episodes
        length, teams = budget.greedy_length, budget.teams
        spare = max(budget.spare_steps(len(budget.run_state.numbers)), 0)
        returns: list[float] = []
        steps, allowed = 0, min(spare, max(int(_ATTEMPT_FRACTION * budget.total), 2 * length))
        wave = max(env.evaluation.num_envs or env.num_envs, teams)
        while episodes := min(max(wanted, teams) - len(returns), wave, (allowed - steps) // length) // teams * teams:
            quota = EpisodeQuota(episodes, min(budget.score_cap, (allowed - steps) // episodes))
            result = self._trainer.evaluate([member], quota, Stream.TARGET, len(returns))[member.number]
            steps += result.steps
            if result.is_cut_by_clock or (result.capped and quota.cap < budget.score_cap):
                return -math.inf, steps
            returns += result.returns
            so_far, margin = Fitness.of(returns), _CONFIDENCE * math.sqrt(len(returns) / wanted)
            # It gives up if a mean one standard error higher would still lack the margin that the end will ask for.
            if len(returns) > 1 and so_far.mean + (1 - margin) * so_far.standard_error < target:
                break
        return Fitness.of(returns).lower_bound(_CONFIDENCE), steps


def _is_too_short(result: EvaluationResult) -> bool:
    """Return whether the clock stopped the first episodes, which then cannot be compared with others."""
    return result.is_cut_by_clock and bool(result.capped)


def _has_same_weights(one: Member, other: Member) -> bool:
    return one.specs == other.specs and all(
        np.array_equal(tensor, other.learners[group].network.weights[name])
        for group, learner in one.learners.items()
        for name, tensor in learner.network.weights.items()
    )
