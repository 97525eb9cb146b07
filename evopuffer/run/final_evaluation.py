"""The episodes that settle a run: they confirm a target, pick the winner, and score it. The main process plays them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from evopuffer.config.constraints import Constraint
from evopuffer.config.schema import Config
from evopuffer.networks.member import Member
from evopuffer.networks.pruning import can_be_pruned, inputs_read, pruned
from evopuffer.pbt.constraints import costs_in, joined_costs, violation
from evopuffer.pbt.fitness import Fitness
from evopuffer.ppo.evaluate import EvaluationResult
from evopuffer.run.budget import Budget, EpisodeQuota
from evopuffer.run.evaluation import play, scored_only
from evopuffer.run.league import League
from evopuffer.run.pick import Finalist, distinct, pick
from evopuffer.run.population import Population
from evopuffer.run.training import Training
from evopuffer.seeding import Stream
from evopuffer.storage.policy_file import Winner
from evopuffer.storage.state import FinalistResult, PickResult

# At most this many of the last generation's members play in the pick.
_LAST_MEMBERS = 4
# The best checkpoint in validation also plays on only these fractions of its inputs.
_KEPT_INPUTS = (0.5, 0.25, 0.1)
# Under `max_seconds`, the pick may take this fraction of the time that is left. The rest is for the score.
_PICK_TIME_FRACTION = 0.5
# A fitness may lie this many standard errors below the target and still be tried, since greedy play tends to beat it.
_ATTEMPT_MARGIN = 2.0
# The fresh episodes' mean has to lie this many standard errors above it. That is 99%, since a run tries several times.
_CONFIDENCE = 2.326
# One attempt may take this fraction of the budget. If fewer episodes than asked for fit, it is judged on those.
_ATTEMPT_FRACTION = 0.1
TIME_FRACTION = 0.25
"""Under `max_seconds`, the fraction of the time left that an evaluation may take if others have yet to follow it."""


class FinalEvaluation:
    def __init__(self, config: Config, budget: Budget, training: Training, league: League | None) -> None:
        self._config, self._budget, self._training = config, budget, training
        self._state, self._clock = budget.run_state, training.vec_env.clock
        self._rated_league = league if config.agents.is_rated else None

    def try_target(self, member: Member, fitness: Fitness) -> None:
        """Play a member that may have reached the target. If it has, it becomes the leader, and the run ends."""
        state, target, error = self._state, self._config.target, fitness.standard_error
        state.target_lower_bound = None
        if target is None or fitness.mean + (_ATTEMPT_MARGIN * error if math.isfinite(error) else 0) < target:
            return
        self._begin("confirming the target", TIME_FRACTION)
        bound, steps = self._lower_bound(member, target)
        state.evaluated_steps += steps
        if bound >= target:
            state.target_lower_bound, state.leader = bound, member.number

    def pick(
        self, population: Population, earlier: Winner | None, fitness_of: Callable[[Member, Fitness], Fitness | None]
    ) -> Winner:
        """Choose the winner. `fitness_of` gives the callbacks' fitness, if they have one."""
        state, fitness = self._state, self._config.fitness
        if earlier and earlier.pick and earlier.pick.trained_steps == state.trained_steps:
            return earlier
        finalists = self._finalists(population.members, population.kept, earlier)
        # With `pick_episodes: 0`, only an earlier winner is left to compare with.
        episodes = self._budget.pick_episodes or fitness.score_episodes
        least_variance = 0.0 if state.fitness_is_from_callback else state.least_variance(fitness.info_key)
        self._pick_steps = 0
        self._begin("picking the winner", _PICK_TIME_FRACTION)

        def play_round(playing: Sequence[Finalist], count: int, round_number: int) -> list[list[float]] | None:
            scores = self._play_round(playing, count, round_number, population.members)
            if scores is None or not state.fitness_is_from_callback:
                return scores
            judged = (fitness_of(one.member, Fitness.of(own)) for one, own in zip(playing, scores, strict=True))
            return [[given.mean] * len(own) if given else own for given, own in zip(judged, scores, strict=True)]

        fewest = max(self._budget.validation_episodes if state.validation.best else 0, 2)
        winner = pick(finalists, episodes, play_round, least_variance, self._config.constraints, fewest)
        results = [_result_of(finalist, least_variance, self._config.constraints) for finalist in finalists]
        outcome = PickResult(
            trained_steps=state.trained_steps, finalists=results, place=finalists.index(winner), steps=self._pick_steps
        )
        return Winner(winner.member, winner.generation, winner.is_greedy, outcome)

    def score(self, winner: Winner) -> EvaluationResult:
        """Play the winner on seeds of their own, so that its score is free of the luck that picked it."""
        quota = EpisodeQuota(self._config.fitness.score_episodes, self._budget.score_cap)
        self._begin("scoring the winner", 1)
        rng, envs = self._training.rng(Stream.SCORE), self._training.vec_env.evaluation
        played = play(self._config, self._training, [winner.member], quota, rng, envs, winner.is_greedy)
        return scored_only(played[winner.member.number])

    def _finalists(
        self, everyone: Sequence[Member], kept: Mapping[str, Member], earlier: Winner | None
    ) -> list[Finalist]:
        """The first is the favourite: the best in validation, the leader's average, or else the fittest member."""
        state, members = self._state, {member.number: member for member in everyone}
        if self._budget.has_reached_target:
            finalists = [Finalist(members[state.leader], "member", state.generation)]
        elif state.validation.best:
            finalists = self._validated_finalists(members, kept)
        elif self._rated_league and "average" in kept and not state.fitness_is_from_callback:
            # Whoever wins most against these opponents may only exploit them, and be the easiest to exploit in turn.
            finalists = [Finalist(kept["average"], "average", state.generation)]
        else:
            finalists = []
            if "average" in kept and not state.fitness_is_from_callback:
                finalists.append(Finalist(kept["average"], "average", state.generation))
            fittest = list(state.fitness)[: 1 if state.fitness_is_from_callback else _LAST_MEMBERS] or [state.leader]
            finalists += [Finalist(members[number], "member", state.generation) for number in fittest]
            if state.best and state.best.generation < state.generation:
                finalists.append(Finalist(kept["best"], "best", state.best.generation))
            if state.best and not state.fitness_is_from_callback:
                finalists.append(Finalist(kept["before_best"], "before_best", state.best.generation))
            if "start" in kept:
                finalists.append(Finalist(kept["start"], "start", 0))
            # Rated matches are always sampled, and a callback is not told how a member is to act.
            if not (self._rated_league or state.fitness_is_from_callback):
                finalists += [replace(finalist, is_greedy=False, scores=[]) for finalist in finalists]
        if self._config.agents.mixed_play:
            finalists = [replace(finalist, is_greedy=False) for finalist in finalists]
        if not self._config.fitness.pick_episodes:
            del finalists[1:]
        if earlier:
            finalists.insert(1, Finalist(earlier.member, "earlier_winner", earlier.generation, earlier.is_greedy))
        return distinct(finalists)

    def _validated_finalists(self, members: Mapping[int, Member], kept: Mapping[str, Member]) -> list[Finalist]:
        """Training fitness has no say, so the finalists are few, and each can play enough episodes to be told apart."""
        state = self._state
        best, *others = (Finalist(kept[one.role], "validated", one.generation) for one in state.validation.best)
        last = Finalist(members[next(iter(state.fitness), state.leader)], "member", state.generation)
        if "average" in kept:
            last = Finalist(kept["average"], "average", state.generation)
        if can_be_pruned(best.member):
            others += [Finalist(pruned(best.member, part), "pruned", best.generation) for part in _KEPT_INPUTS]
        if "start" in kept:
            others.append(Finalist(kept["start"], "start", 0))
        return [best, last, *others, *(replace(one, is_greedy=False, scores=[]) for one in (best, last))]

    def _play_round(
        self, finalists: Sequence[Finalist], episodes: int, round_number: int, everyone: Sequence[Member]
    ) -> list[list[float]] | None:
        """Return each finalist's scores on the round's seeds, or None if the clock stopped it."""
        teams, at_once = self._budget.teams, len(self._training.vec_env.evaluation.rows)
        quota = EpisodeQuota(-(-episodes // teams) * teams, self._budget.score_cap)
        played: dict[int, EvaluationResult] = {}
        for is_greedy in (True, False):
            # Finalists from different generations may have the same number.
            members = [replace(one.member, number=i) for i, one in enumerate(finalists) if one.is_greedy == is_greedy]
            for start in range(0, len(members), at_once):
                playing = members[start : start + at_once]
                if self._rated_league:
                    results = self._rated_league.play_against(playing, everyone, quota, round_number)
                else:
                    results = self._compare(playing, quota, self._training.rng(Stream.PICK, round_number), is_greedy)
                self._pick_steps += sum(result.steps for result in results.values())
                if any(result.is_cut_by_clock for result in results.values()):
                    return None
                played |= results
        for i, finalist in enumerate(finalists):
            costs = costs_in(played[i].info, self._config.constraints)
            finalist.costs = joined_costs([finalist.costs, costs]) if finalist.costs else costs
        return [played[i].returns for i in range(len(finalists))]

    def _compare(
        self, members: Sequence[Member], quota: EpisodeQuota, rng: np.random.Generator, is_greedy: bool | None = None
    ) -> dict[int, EvaluationResult]:
        """Whatever a choice depends on is played on the validation envs, so that nothing is selected on the score's."""
        return play(self._config, self._training, members, quota, rng, self._training.vec_env.validation, is_greedy)

    def _begin(self, phase: str, time_fraction: float) -> None:
        deadline = self._budget.evaluation_deadline(self._clock.seconds, time_fraction)
        self._clock.begin(phase, self._state.steps, deadline)

    def _lower_bound(self, member: Member, target: float) -> tuple[float, int]:
        """Return a lower bound of the member's mean, and the steps spent. It plays in waves, so a failure is cheap."""
        env, budget, wanted = self._config.env, self._budget, self._config.fitness.target_episodes
        length, teams = budget.greedy_length, budget.teams
        spare = max(budget.total - budget.run_state.steps, 0)
        returns: list[float] = []
        constraints, costs = self._config.constraints, costs_in({}, self._config.constraints)
        steps, allowed = 0, min(spare, max(int(_ATTEMPT_FRACTION * budget.total), 2 * length))
        wave = max(env.evaluation.num_envs or env.num_envs, teams)
        while episodes := min(max(wanted, teams) - len(returns), wave, (allowed - steps) // length) // teams * teams:
            quota = EpisodeQuota(episodes, min(budget.score_cap, (allowed - steps) // episodes))
            result = self._compare([member], quota, self._training.rng(Stream.TARGET, len(returns)))[member.number]
            steps += result.steps
            if result.is_cut_by_clock or (result.capped and quota.cap < budget.score_cap):
                return -math.inf, steps
            returns += result.returns
            costs = joined_costs([costs, costs_in(result.info, constraints)])
            so_far, margin = Fitness.of(returns), _CONFIDENCE * math.sqrt(len(returns) / wanted)
            # It gives up if a mean one standard error higher would still lack the margin that the end will ask for.
            if len(returns) > 1 and so_far.mean + (1 - margin) * so_far.standard_error < target:
                break
        if violation(costs, constraints):
            return -math.inf, steps
        least_variance = self._state.least_variance(self._config.fitness.info_key)
        return Fitness.of(returns, least_variance).lower_bound(_CONFIDENCE), steps


def _result_of(finalist: Finalist, least_variance: float, constraints: Mapping[str, Constraint]) -> FinalistResult:
    fitness = finalist.fitness(least_variance)
    return FinalistResult(
        origin=finalist.origin,
        member=finalist.member.number,
        generation=finalist.generation,
        deterministic=finalist.is_greedy,
        mean=fitness.mean if fitness.known else None,
        standard_error=fitness.standard_error if math.isfinite(fitness.standard_error) else None,
        episodes=len(finalist.scores),
        unscored=finalist.unscored,
        violation=violation(finalist.costs, constraints),
        inputs=inputs_read(finalist.member) if finalist.origin == "pruned" else None,
    )
