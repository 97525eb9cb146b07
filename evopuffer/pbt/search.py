"""The search: from a generation's fitness to a plan for the next. pbt/plan.py carries the plan out.

1. Within each island, fitness adds to the evidence on each member's genes, and the members average their actors. A
   tournament on the evidence replaces a member that clearly trails by a child with mutated genes.
2. Between blocks, a tournament on mean fitness makes one that clearly trails a mutated copy of a winner.
3. An island gives half of its members to a challenger with another recipe, shape or env genes, when
   pbt/proposals.py has one. When one of the two has proved the better, the other's members join it.

Islands of one have only the second step, which is then population-based training (Jaderberg et al., 2017). A plan is a
pure function of what it is given, so a resumed run decides as an unbroken one would.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.networks.member import Genes
from evopuffer.networks.spec import NetworkSpec, Templates
from evopuffer.pbt.architecture import largest_spec
from evopuffer.pbt.constraints import joined_costs, next_multipliers
from evopuffer.pbt.env_genes import mutated_env_genes
from evopuffer.pbt.fitness import MAX_Z_SCORE, Fitness, normal_scores, ranking
from evopuffer.pbt.genes import clamp_minibatch_size, varied_genes
from evopuffer.pbt.initial import initial_discounts
from evopuffer.pbt.islands import EVIDENCE_DECAY, EVIDENCE_ERROR, Block, Challenge, ChallengeResult, Island, SearchState
from evopuffer.pbt.mutation import mutate_genes
from evopuffer.pbt.plan import Average, Child, Measured, Plan, Reshape
from evopuffer.pbt.proposals import Proposal, Proposer
from evopuffer.pbt.recipes import (
    FRAME_STACK,
    allowed_choices,
    pinned_genes,
    restarts,
    spec_with,
    starting_factors,
    varies_recipes,
)
from evopuffer.pbt.recombination import outliers
from evopuffer.pbt.selection import Outcome, SelectionState, run_tournament
from evopuffer.pbt.verdicts import difference, tie_margin, verdict
from evopuffer.seeding import Stream

# The error of the evidence is known, so the tournament's t-test is given as many episodes as make it a z-test.
_EVIDENCE_EPISODES = 1000


def next_plan(search: SearchState, measured: Measured, config: Config, templates: Templates) -> Plan:
    return _Planner(search, measured, config, templates).make()


def selects(config: Config) -> bool:
    """Return whether fitness decides which members go on."""
    return config.evolution.strategy == "tournament" and config.population.size > 1


def tries_recipes(config: Config) -> bool:
    """A challenger needs an island of several members to split off from."""
    return selects(config) and config.population.island_size > 1 and varies_recipes(config)


def mutates_shapes(config: Config) -> bool:
    return selects(config) and config.evolution.architecture.rate > 0


def may_use_q_critic(config: Config, templates: Templates) -> bool:
    spec = next(iter(templates.values())).spec
    return config.q_critic.alone or bool(
        tries_recipes(config) and allowed_choices(config, templates, spec).get("q_critic")
    )


def largest_reachable_spec(config: Config, spec: NetworkSpec) -> NetworkSpec:
    """Return the largest network that a member can grow from `spec`, for the estimate of memory."""
    if tries_recipes(config) and spec.is_mlp and not (config.evolution.genes.memory.frozen or config.env.is_on_device):
        spec = spec.with_history(max(spec.frame_stack, FRAME_STACK), spec.action_repeat)
    may_grow = mutates_shapes(config) or any(change.shape for change in config.evolution.schedule)
    return largest_spec(spec, config.evolution.architecture) if may_grow else spec


class _Planner:
    def __init__(self, search: SearchState, measured: Measured, config: Config, templates: Templates) -> None:
        self._measured, self._config, self._templates = measured, config, templates
        self._progress = measured.schedule_progress
        self._search = search.model_copy(deep=True)
        self._search.advance_to(self._progress)
        self._plan = Plan(self._search)
        # This is taken now, since an island's members change while the plan is made.
        self._fitness = {island.number: island.fitness(measured.fitness) for island in search.islands}
        self._scored = {
            island.number: [number for number in island.members if measured.fitness[number].known]
            for island in search.islands
        }
        """The members of each island that have a fitness, and so can be parents."""

    def make(self) -> Plan:
        for island in self._search.islands:
            if self._scored[island.number]:
                self._evolve(island)
        if not selects(self._config):
            self._follow_schedule()
            return self._plan
        copied = self._select_blocks()
        for position, block in enumerate(self._search.blocks):
            if position in copied or not any(self._scored[island.number] for island in block.islands):
                continue
            if len(block.islands) > 1:
                self._judge_challengers(block)
            elif len(block.members) > 1:
                proposal = Proposer(block, self._search, self._measured, self._config, self._templates).propose()
                if proposal:
                    self._begin_challenge(block, proposal)
        for island in self._search.islands:
            if island.has_q_critic:
                self._keep_alike(island)
        return self._plan

    def _keep_alike(self, island: Island) -> None:
        """Make all new members of an island with a Q-critic exact copies, so that any process can train any of them."""
        plan, new = self._plan, [number for number in island.members if number in self._plan.children]
        for number in new:
            first = plan.children[new[0]]
            genes = {**self._measured.members[first.parent].genes, **island.pinned}
            plan.children[number] = Child(first.parent, genes, changes=first.changes)
        plan.reshapes = [reshape for reshape in plan.reshapes if reshape.members[0] not in island.members]

    def _evolve(self, island: Island) -> None:
        """Add to the evidence, average the actors, and replace a member that clearly trails within its island."""
        measured, evidence = self._measured, self._search.evidence
        if not measured.is_stale:
            island.record(self._progress, self._fitness[island.number].mean)
            self._update_multipliers(island)
        if len(island.members) == 1 or island.has_q_critic:
            return
        fitness = {number: measured.fitness[number] for number in self._scored[island.number]}
        outlying = outliers([measured.members[number] for number in fitness], measured.members_at_start)
        self._plan.averages.append(Average(list(fitness), outlying))
        scores = dict.fromkeys(fitness, 0.0) if measured.is_stale else normal_scores(fitness)
        scores |= dict.fromkeys(outlying, -MAX_Z_SCORE)
        for number, score in scores.items():
            evidence[number] += (1 - EVIDENCE_DECAY) * (score - evidence[number])
        if not selects(self._config):
            return

        contestants = {number: measured.fitness[number] for number in island.members}
        contestants |= {number: Fitness(evidence[number], EVIDENCE_ERROR, _EVIDENCE_EPISODES) for number in fitness}
        rng = self._rng(Stream.SELECTION, island.members[0])
        outcome = self._tournament(contestants, island.leader, island.last_birth, rng)
        island.leader = outcome.leader
        for number, parent in outcome.parents.items():
            self._add_child(number, Child(parent, self._mutated_genes(number, parent, island), mutates_weights=True))
            island.last_birth = measured.generation
        if len(fitness) < len(island.members):
            # The earlier rollouts and the recurrent state of a member that has diverged are not finite.
            self._plan.resets_envs.update(island.members)

    def _update_multipliers(self, island: Island) -> None:
        measured, constraints, numbers = self._measured, self._config.constraints, self._scored[island.number]
        if constraints:
            costs = joined_costs([measured.costs[number] for number in numbers])
            returns = [value for number in numbers for value in measured.returns[number]]
            island.multipliers = next_multipliers(island.multipliers, constraints, costs, returns)

    def _select_blocks(self) -> list[int]:
        """Make each block that clearly trails a copy of a winner. A block that is split plays by its fittest island."""
        search = self._search
        fittest = [self._fittest(block.islands) for block in search.blocks]
        fitness = {position: self._fitness[island.number] for position, island in enumerate(fittest)}
        outcome = self._tournament(fitness, search.leading_block, search.last_copy, self._rng(Stream.BLOCK_SELECTION))
        search.leading_block = outcome.leader
        # An island that has ended no episode may be playing longer ones because it has improved.
        copied = [
            position
            for position in outcome.parents
            if not all(number in self._measured.outdated for number in fittest[position].members)
        ]
        for position in copied:
            self._copy(search.blocks[position], fittest[outcome.parents[position]])
        return copied

    def _copy(self, block: Block, source: Island) -> None:
        search, members, parents = self._search, block.members, self._parents(source)
        env_genes = mutated_env_genes(source.env_genes, self._config, self._rng(Stream.ENV_GENES, members[0]))
        for place, number in enumerate(members):
            parent = parents[place % len(parents)]
            genes = self._mutated_genes(number, parent, source)
            self._add_child(number, Child(parent, genes, mutates_weights=True, env_genes=env_genes))
        own = {"number": block.islands[0].number, "members": members, "leader": members[0], "challenge": None}
        own |= {"env_genes": env_genes}
        block.islands, block.diagnostics = [source.model_copy(update=own, deep=True)], []
        self._plan.resets_envs.update(members)
        # Changes of shape are spaced evenly. A run has so few copies that by chance it might never try one.
        rate = self._config.evolution.architecture.rate
        if int((search.copies + 1) * rate + 0.5) > int(search.copies * rate + 0.5):
            self._plan.reshapes.append(Reshape(members))
        search.copies += 1
        search.last_copy = self._measured.generation

    def _begin_challenge(self, block: Block, proposal: Proposal) -> None:
        """The worse members restart. For other changes, the two halves get equally good genes."""
        (island,), changes, evidence = block.islands, proposal.changes, self._search.evidence
        is_restart = proposal.is_restart or restarts(changes, self._config)
        ranked = sorted(island.members, key=lambda number: (number != island.leader, -evidence[number]))
        members = ranked[1::2]
        if is_restart:
            worst_first = sorted(ranked[1:], key=lambda number: (number not in self._plan.children, evidence[number]))
            # Env genes restart only where little has been learned, and there many values have to be tried in turn.
            count = len(ranked) * 3 // 4 if proposal.env_genes else len(members)
            members = sorted(worst_first[:count])
        challenge = Challenge(
            changes=changes,
            env_genes=proposal.env_genes or {},
            is_restart=is_restart,
            reason=proposal.reason,
            began=self._progress,
            first_step=self._measured.steps,
        )
        challenger = self._search.split(block, island, members, challenge)
        self._plan.resets_envs.update(block.members)
        if is_restart:
            challenger.began, challenger.curve = self._progress, []
        if challenge.is_shape:
            self._plan.reshapes.append(Reshape(members))
        else:
            self._change_recipe(challenger, challenge, island.leader)

    def _change_recipe(self, challenger: Island, challenge: Challenge, older_leader: int) -> None:
        config, changes, leader = self._config, challenge.changes, self._measured.members[older_leader]
        spec = spec_with(leader.first_spec, changes, config)
        if challenger.has_q_critic:
            challenger.recipe = {gene: value for gene, value in challenger.recipe.items() if gene != "q_critic"}
            challenger.pinned.pop("gamma", None)
        challenger.recipe |= changes
        challenger.env_genes |= challenge.env_genes
        challenger.pinned |= pinned_genes(changes, spec, self._measured.episode_length, config)
        factors = starting_factors(changes)
        if challenge.is_restart:
            # This makes up for the annealing so far.
            factors["learning_rate"] = 1 / (1 - self._progress)
        varied = varied_genes(config, spec.is_mlp, factors)
        changed = {name: value for name, value in varied.items() if challenge.is_restart or name in factors}
        for number in challenger.members:
            if challenge.is_restart:
                child = Child(older_leader, leader.genes, is_restart=True)
            else:
                child = self._plan.children.get(number) or Child(number, self._measured.members[number].genes)
            discounts = self._initial_discounts(number) if challenge.is_restart else {}
            genes = {**child.genes, **changed, **discounts, **challenger.pinned}
            self._add_child(number, replace(child, genes=genes, changes=changes, env_genes=challenge.env_genes))

    def _judge_challengers(self, block: Block) -> None:
        older, *challengers = block.islands
        noise_gate, defending = self._config.evolution.noise_gate, self._fitness[older.number]
        winners, losers = [], []
        for island in challengers:
            challenge, fitness = island.challenge, self._fitness[island.number]
            assert challenge is not None
            challenge.generations += 1
            margin = tie_margin(older, defending) if challenge.changes else 0
            if fitness.known and defending.known and not self._measured.is_stale:
                challenge.record_lead(difference(fitness, defending), margin, noise_gate)
            outcome = verdict(island, older, self._progress, noise_gate)
            if fitness.known and (outcome == "won" or not defending.known):
                winners.append(island)
            elif outcome == "lost" or not fitness.known:
                losers.append(island)
        if winners:
            winner = self._fittest(winners)
            self._merge(block, winner, [island for island in block.islands if island is not winner])
        elif losers:
            self._merge(block, older, losers)

    def _merge(self, block: Block, winner: Island, losers: Sequence[Island]) -> None:
        """The losers' members take the winner's actor.

        A member keeps the genes that it is being judged on, unless they are what has lost. It then becomes a child of
        the winner's leader. After a contest of shapes it also keeps its values.
        """
        older, peers = block.islands[0], self._parents(winner)
        challenges = [island.challenge for island in (winner, *losers) if island.challenge]
        is_shape = all(challenge.is_shape for challenge in challenges)
        keeps_genes = all(
            not challenge.is_restart and challenge.changes.keys() <= {"memory"} for challenge in challenges
        )
        for island in (winner, *losers):
            if island.challenge:
                self._search.results.append(self._result(island, older, won=island is winner))
        for island in losers:
            for number in island.members:
                if keeps_genes and number not in self._plan.children and number in self._scored[island.number]:
                    genes = self._measured.members[number].genes
                    self._plan.children[number] = Child(winner.leader, genes, critics=peers, keeps_values=is_shape)
                else:
                    genes = self._mutated_genes(number, winner.leader, winner)
                    if not is_shape:
                        genes = {**genes, **self._initial_discounts(number), **winner.pinned}
                    self._add_child(number, Child(winner.leader, genes, critics=peers, mutates_weights=True))
            winner.members = sorted(winner.members + island.members)
            block.islands.remove(island)
        winner.challenge = None
        if is_shape:
            block.last_shape = self._progress
        self._plan.resets_envs.update(winner.members)

    def _result(self, challenger: Island, older: Island, won: bool) -> ChallengeResult:
        assert challenger.challenge is not None
        own, defending = self._fitness[challenger.number], self._fitness[older.number]
        return ChallengeResult(
            **challenger.challenge.model_dump(include={"changes", "env_genes", "is_restart", "reason", "first_step"}),
            island=challenger.number,
            recipe=older.recipe,
            last_step=self._measured.steps,
            fitness=own.mean if own.known else None,
            older_fitness=defending.mean if defending.known else None,
            won=won,
            had_stalled=older.has_stalled(self._progress),
        )

    def _follow_schedule(self) -> None:
        search, schedule = self._search, self._config.evolution.schedule
        # A resume with a larger budget sets the progress back, but undoes no change.
        changes = [change for change in schedule[search.changes_made :] if change.at <= self._progress]
        if not changes:
            return
        search.changes_made += len(changes)
        for island in search.islands:
            for number in self._scored[island.number]:
                genes = self._measured.members[number].genes
                for change in changes:
                    genes = clamp_minibatch_size({**genes, **change.genes}, self._config)
                self._add_child(number, Child(number, genes))
            if self._scored[island.number] and any(change.shape for change in changes):
                members = sorted(island.members, key=lambda number: number not in self._scored[island.number])
                self._plan.reshapes.append(Reshape(members, changes))
                self._plan.resets_envs.update(members)

    def _tournament(
        self, fitness: Mapping[int, Fitness], leader: int, last_birth: int, rng: np.random.Generator
    ) -> Outcome:
        state = SelectionState(leader, self._measured.generation - last_birth, self._progress)
        return run_tournament(fitness, state, self._config.evolution, rng)

    def _fittest(self, islands: Sequence[Island]) -> Island:
        return islands[ranking({i: self._fitness[island.number] for i, island in enumerate(islands)})[0]]

    def _parents(self, island: Island) -> list[int]:
        """Return the members of an island that have a fitness, its leader first."""
        return sorted(self._scored[island.number], key=lambda number: number != island.leader)

    def _add_child(self, number: int, child: Child) -> None:
        """There is no evidence yet on a child's genes."""
        self._plan.children[number], self._search.evidence[number] = child, 0.0

    def _mutated_genes(self, number: int, parent: int, island: Island) -> Genes:
        rng = self._rng(Stream.MUTATION, number)
        return {**mutate_genes(self._measured.members[parent], self._config, self._templates, rng), **island.pinned}

    def _initial_discounts(self, number: int) -> Genes:
        """A trial of a recipe must not cost an island its spread of discounts, which leads out of local optima."""
        return initial_discounts(self._config, self._search.block_of(number).members.index(number))

    def _rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        return seeding.generator(self._config.train.seed, stream, self._measured.generation, member)
