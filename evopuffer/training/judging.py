"""Greedy episodes that settle a run: confirming that a target is reached, and picking the winner."""

import math
from collections.abc import Mapping, Sequence

from evopuffer.cluster.group import MAIN, Cluster
from evopuffer.config.schema import Config
from evopuffer.evolution.selection import Fitness, ranking
from evopuffer.policy.member import Member
from evopuffer.seeding import Stream
from evopuffer.training import population
from evopuffer.training.budget import FINALISTS, Budget, Quota
from evopuffer.training.games.league import League
from evopuffer.training.local_members import LocalMembers

# In standard errors: how far below the target a fitness may lie and still be tried, since greedy play tends to beat
# it, and how far above it the fresh episodes' mean has to lie. That is 99%, since a run makes several attempts.
_HOPE = 2.0
_CONFIDENCE = 2.326
# The most of the budget that one attempt may take. If fewer episodes than asked for fit, it is judged on those.
_ATTEMPT_SHARE = 0.1


class Judge:
    def __init__(
        self, config: Config, cluster: Cluster, budget: Budget, local: LocalMembers, league: League | None
    ) -> None:
        self._config = config
        self._cluster = cluster
        self._budget = budget
        self._local = local
        self._league = league

    def try_target(self, fitness: Mapping[int, Fitness], everyone: Sequence[Member]) -> None:
        """If the best member may have reached the target, the main process plays it. Success goes into the progress."""
        progress, target, best = self._budget.progress, self._config.train.target_fitness, ranking(fitness)[0]
        progress.confirmed, error = None, fitness[best].standard_error
        if target is None or fitness[best].mean + (_HOPE * error if math.isfinite(error) else 0) < target:
            return
        outcome = self._lower_bound(everyone[progress.numbers.index(best)], target) if self._cluster.is_main else None
        bound, steps = self._cluster.exchange(outcome)[MAIN]
        progress.evaluated_steps += steps
        if bound >= target:
            progress.confirmed, progress.leader = bound, best

    def pick(self, own: Sequence[Member], everyone: Sequence[Member]) -> tuple[int, dict[int, Fitness]]:
        """The winner, and the greedy returns or the ratings that it was picked by, if it had rivals."""
        progress, budget = self._budget.progress, self._budget
        if budget.has_reached_target:
            return progress.leader, {}
        if len(progress.fitness) < 2 or progress.is_supplied:
            return next(iter(progress.fitness), progress.leader), {}
        fittest = list(progress.fitness)[:FINALISTS]
        own = [member for member in own if member.number in fittest]
        quota = budget.pick(len(progress.numbers))
        if self._league and self._config.agents.is_rated:
            rated, measured = self._league.rate(everyone, own, quota, Stream.PICK)
            progress.evaluated_steps += sum(each.evaluation_steps for each in measured.values())
            finalists = {number: rated[number] for number in fittest}
        else:
            played = self._local.play(own, quota, Stream.PICK) if own else {}
            results = population.by_member(self._cluster, {n: [each.returns, each.steps] for n, each in played.items()})
            progress.evaluated_steps += sum(steps for _, steps in results.values())
            finalists = {number: Fitness.of(results[number][0]) for number in fittest}
        # Of equals, max takes the first, which has the better fitness.
        return max(finalists, key=lambda number: finalists[number].mean), finalists

    def _lower_bound(self, member: Member, target: float) -> tuple[float, int]:
        """Of its mean, and the steps spent. Whole episodes only, in waves, so that a failure is cheap."""
        env, cap, wanted = self._config.env, self._budget.greedy_cap, self._config.fitness.target_episodes
        spare = max(self._budget.spare_steps(len(self._budget.progress.numbers)), 0)
        returns: list[float] = []
        steps, allowed = 0, min(spare, max(int(_ATTEMPT_SHARE * self._budget.total), 2 * cap))
        seats = self._budget.seats
        wave = max(env.evaluation.num_envs or env.num_envs, seats)
        while episodes := min(max(wanted, seats) - len(returns), wave, (allowed - steps) // cap) // seats * seats:
            played = self._local.play([member], Quota(episodes, cap), Stream.TARGET, len(returns))
            returns, steps = returns + played[member.number].returns, steps + played[member.number].steps
            so_far, margin = Fitness.of(returns), _CONFIDENCE * math.sqrt(len(returns) / wanted)
            # Given up if a mean one standard error higher would still lack the margin that the end will ask for.
            if len(returns) > 1 and so_far.mean + (1 - margin) * so_far.standard_error < target:
                break
        return Fitness.of(returns).lower_bound(_CONFIDENCE), steps
