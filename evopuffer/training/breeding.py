"""From one generation's members to the next one's. Every process knows the plan; the main one carries it out."""

from collections.abc import Mapping, Sequence

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.evolution.mutation import Birth, make_child
from evopuffer.evolution.replay import replayed
from evopuffer.evolution.selection import Fitness, Plan, Standing, plan_generation
from evopuffer.policy.blueprint import Blueprints
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Member
from evopuffer.seeding import Stream
from evopuffer.training.budget import Budget
from evopuffer.training.events import Selection


class Breeder:
    def __init__(self, config: Config, blueprints: Blueprints, budget: Budget) -> None:
        self._config = config
        self._blueprints = blueprints
        self._budget = budget
        self._progress = budget.progress

    def plan(self, fitness: Mapping[int, Fitness], size: int) -> Plan:
        """A scheduled change makes each member a child of itself."""
        progress, evolution = self._progress, self._config.evolution
        if evolution.strategy == "tournament":
            standing = Standing(progress.leader, progress.generation - progress.last_birth, self._budget.schedule_share)
            return plan_generation(fitness, size, standing, evolution, self._rng(Stream.SELECTION))
        changing = [number for number in progress.numbers if fitness[number].known and self._due > progress.scheduled]
        return Plan(progress.numbers, {number: number for number in changing}, progress.leader)

    def carry_out(
        self, plan: Plan, everyone: Sequence[Member], met: Mapping[int, Mapping[str, Inputs]]
    ) -> tuple[list[Member], Selection]:
        config, progress = self._config, self._progress
        before = {member.number: member for member in everyone}
        members, births = {number: before[number] for number in plan.survivors}, []
        for count, (number, parent) in enumerate(plan.parents.items(), progress.births):
            rng = self._rng(Stream.MUTATION, number)
            if changes := config.evolution.schedule[progress.scheduled : self._due]:
                members[number], mutations = replayed(
                    before[parent], changes, met[parent], config, self._blueprints, rng
                )
            else:
                members[number], mutations = make_child(
                    before[parent], number, count, met[parent], config, self._blueprints, rng
                )
            births.append(Birth(progress.generation + 1, number, parent, mutations))
        return list(members.values()), Selection(births, [before[n] for n in before if n not in members])

    def record(self, plan: Plan) -> None:
        progress = self._progress
        progress.numbers, progress.leader, progress.scheduled = plan.survivors, plan.leader, self._due
        progress.births += len(plan.parents)
        if plan.parents:
            progress.last_birth = progress.generation
        kept = set(plan.survivors) - set(plan.parents)
        progress.fitness = {number: mean for number, mean in progress.fitness.items() if number in kept}

    @property
    def _due(self) -> int:
        """How many of the schedule's changes have come due. A resume with a larger budget takes none back."""
        share = self._budget.schedule_share
        return max(sum(change.at <= share for change in self._config.evolution.schedule), self._progress.scheduled)

    def _rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        return seeding.generator(self._config.train.seed, stream, self._progress.generation, member)
