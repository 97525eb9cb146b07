"""The search: from a generation's fitness to a plan for the next. pbt/plan.py carries the plan out.

1. Within each island, fitness adds to the evidence on each member's genes, and the members average their actors. A
   tournament on the evidence replaces a member that clearly trails by a child with mutated genes.
2. Between blocks, a tournament on mean fitness makes one that clearly trails a mutated copy of a winner.
3. An island that has stalled gives half of its members to a challenger, on new weights or with another shape. When one
   of the two has proved the better, the other's members join it.

Islands of one have only the second step, which is then population-based training (Jaderberg et al., 2017). A plan is a
pure function of what it is given, so a resumed run decides as an unbroken one would.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.networks.member import Genes
from evopuffer.networks.spec import NetworkSpec, Templates
from evopuffer.pbt.architecture import largest_spec
from evopuffer.pbt.fitness import Fitness, ranking
from evopuffer.pbt.genes import clamp_minibatch_size, varied_genes, with_discounts_halfway
from evopuffer.pbt.islands import Block, Island, SearchState
from evopuffer.pbt.mutation import mutate_genes
from evopuffer.pbt.plan import Child, Measured, Plan, Reshape
from evopuffer.pbt.recombination import MAX_Z_SCORE, averaging_weights, normal_scores, outliers, z_scores
from evopuffer.pbt.selection import Outcome, SelectionState, run_tournament
from evopuffer.seeding import Stream

_EVIDENCE_DECAY = 0.85
# This is the standard error of that moving average, if the normal scores are pure noise.
_EVIDENCE_ERROR = math.sqrt((1 - _EVIDENCE_DECAY) / (1 + _EVIDENCE_DECAY))
# That error is known, not estimated, so the tournament's t-test is given as many episodes as make it a z-test.
_EVIDENCE_EPISODES = 1000

# A restarted island's members take turns at these factors. The learning rate makes up for the annealing so far.
_HIGH_GAMMA_RESTART: Sequence[Mapping[str, float]] = (
    {"gamma": 0.1, "gae_lambda": 0.2, "learning_rate": 2},
    {"gamma": 0.1, "gae_lambda": 0.2, "learning_rate": 3, "entropy_coef": 2},
)
_EXPLORING_RESTART: Sequence[Mapping[str, float]] = (
    {"learning_rate": 2, "entropy_coef": 6},
    {"gamma": 3, "gae_lambda": 2, "learning_rate": 2, "entropy_coef": 3},
)
# This limit is lifted once a restart has won, since that shows the task to have poor optima.
_MOST_RESTARTS = 2
# No restart begins after the first of these points of the schedule, and none goes on past the second.
_LAST_RESTART, _END_OF_RESTARTS = 0.6, 0.8

# A shape is tried for this many generations, or for this much of the schedule if long episodes prolong them.
_SHAPE_GENERATIONS, _LONGEST_SHAPE = 4, 0.1
# A split halves each side's data. So a block stays whole for this much of the schedule, over `architecture.rate`,
# before it tries a shape, and tries none after the second point.
_SHAPE_INTERVAL, _LAST_SHAPE = 0.1, 0.7

_WINS_TO_TAKE_OVER = 2


def next_plan(search: SearchState, measured: Measured, config: Config, templates: Templates) -> Plan:
    return _Planner(search, measured, config, templates).make()


def selects(config: Config) -> bool:
    """Return whether fitness decides which members go on."""
    return config.evolution.strategy == "tournament" and config.population.size > 1


def mutates_shapes(config: Config) -> bool:
    return selects(config) and config.evolution.architecture.rate > 0


def largest_reachable_spec(config: Config, spec: NetworkSpec) -> NetworkSpec:
    """Return the largest network that a member can grow from `spec`, for the estimate of memory."""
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
            elif self._is_due_to_restart(block):
                self._restart(block)
            elif self._is_due_to_try_shape(block):
                self._try_shape(block)
        return self._plan

    def _evolve(self, island: Island) -> None:
        """Add to the evidence, average the actors, and replace a member that clearly trails within its island."""
        measured, evidence = self._measured, self._search.evidence
        if not measured.is_stale:
            island.record(self._progress, self._fitness[island.number].mean)
        if len(island.members) == 1:
            return
        fitness = {number: measured.fitness[number] for number in self._scored[island.number]}
        outlying = outliers([measured.members[number] for number in fitness], measured.members_at_start)
        no_scores = dict.fromkeys(fitness, 0.0)
        self._plan.averages.append(averaging_weights(no_scores if measured.is_stale else z_scores(fitness), outlying))
        scores = (no_scores if measured.is_stale else normal_scores(fitness)) | dict.fromkeys(outlying, -MAX_Z_SCORE)
        for number, score in scores.items():
            evidence[number] += (1 - _EVIDENCE_DECAY) * (score - evidence[number])
        if not selects(self._config):
            return

        contestants = {number: measured.fitness[number] for number in island.members}
        contestants |= {number: Fitness(evidence[number], _EVIDENCE_ERROR, _EVIDENCE_EPISODES) for number in fitness}
        rng = self._rng(Stream.SELECTION, island.members[0])
        outcome = self._tournament(contestants, island.leader, island.last_birth, rng)
        island.leader = outcome.leader
        for number, parent in outcome.parents.items():
            self._add_child(number, Child(parent, self._halfway_genes(number, parent), mutates_weights=True))
            island.last_birth = measured.generation
        if len(fitness) < len(island.members):
            # The earlier rollouts and the recurrent state of a member that has diverged are not finite.
            self._plan.resets_envs.update(island.members)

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
        for place, number in enumerate(members):
            parent = parents[place % len(parents)]
            self._add_child(number, Child(parent, self._mutated_genes(number, parent), mutates_weights=True))
        own = {"number": block.islands[0].number, "members": members, "leader": members[0], "challenge": None}
        block.islands = [source.model_copy(update=own, deep=True)]
        self._plan.resets_envs.update(members)
        # Changes of shape are spaced evenly. A run has so few copies that by chance it might never try one.
        rate = self._config.evolution.architecture.rate
        if int((search.copies + 1) * rate + 0.5) > int(search.copies * rate + 0.5):
            self._plan.reshapes.append(Reshape(members))
        search.copies += 1
        search.last_copy = self._measured.generation

    def _is_due_to_restart(self, block: Block) -> bool:
        config, island, after = self._config, block.islands[0], self._config.evolution.restart_after
        # New weights would lose what a curriculum, a warm start or an expert has taught.
        has_been_taught = config.curriculum.resolved_stages() or config.starts_trained
        if after is None or not config.evolution.gene_rate or has_been_taught:
            return False
        own_steps = self._measured.steps * len(block.members) / len(self._measured.members)
        has_time = own_steps >= after and self._progress <= _LAST_RESTART
        has_tries = block.restarts < _MOST_RESTARTS or island.is_restarted
        return len(block.members) > 1 and has_time and has_tries and island.has_stalled(self._progress)

    def _restart(self, block: Block) -> None:
        """The worse half of the members start on new weights."""
        island, evidence = block.islands[0], self._search.evidence
        rivals = [number for number in island.members if number != island.leader]
        rivals.sort(key=lambda number: (number not in self._plan.children, evidence[number]))
        members = sorted(rivals[: len(island.members) // 2])
        # Early selection is biased toward a low gamma, so a high one is tried for as long as it wins.
        variations = _HIGH_GAMMA_RESTART if not block.restarts or island.is_restarted else _EXPLORING_RESTART
        leader = self._measured.members[island.leader]
        for place, number in enumerate(members):
            varied = varied_genes(self._config, leader.first_spec.is_mlp, variations[place % len(variations)])
            self._add_child(number, Child(island.leader, {**leader.genes, **varied}, is_restart=True))
        challenger = self._search.split(block, island, members, "restart")
        challenger.began, challenger.curve = self._progress, []
        block.restarts += 1
        self._plan.resets_envs.update(block.members)

    def _is_due_to_try_shape(self, block: Block) -> bool:
        has_waited = (self._progress - block.last_merge) * self._config.evolution.architecture.rate >= _SHAPE_INTERVAL
        has_time = has_waited and self._progress < _LAST_SHAPE
        return len(block.members) > 1 and has_time and block.islands[0].has_stalled(self._progress)

    def _try_shape(self, block: Block) -> None:
        """Every second member by its evidence changes shape, so that neither half has the better genes."""
        island, evidence = block.islands[0], self._search.evidence
        ranked = sorted(island.members, key=lambda number: (number != island.leader, -evidence[number]))
        self._search.split(block, island, ranked[1::2], "shape")
        self._plan.reshapes.append(Reshape(ranked[1::2]))
        self._plan.resets_envs.update(block.members)

    def _judge_challengers(self, block: Block) -> None:
        """The older island has had more training, so it stays unless a challenger has clearly beaten it."""
        older, *challengers = block.islands
        gate, defending = self._config.evolution.noise_gate, self._fitness[older.number]
        winners, losers = [], []
        for island in challengers:
            challenge, fitness = island.challenge, self._fitness[island.number]
            assert challenge is not None
            challenge.generations += 1
            if fitness.known and defending.known and not self._measured.is_stale:
                challenge.record_lead(fitness, defending, gate)
            if challenge.kind == "restart":
                has_ended = self._progress >= _END_OF_RESTARTS or island.has_stalled(self._progress)
            else:
                is_overdue = self._progress - challenge.began >= _LONGEST_SHAPE or self._is_due_to_restart(block)
                has_ended = challenge.generations >= _SHAPE_GENERATIONS or is_overdue
            has_won = challenge.wins >= _WINS_TO_TAKE_OVER or (has_ended and challenge.leads_clearly(gate))
            if fitness.known and (has_won or not defending.known):
                winners.append(island)
            elif has_ended or not fitness.known:
                losers.append(island)
        if winners:
            winner = self._fittest(winners)
            self._merge(block, winner, [island for island in block.islands if island is not winner])
        elif losers:
            self._merge(block, older, losers)

    def _merge(self, block: Block, winner: Island, losers: Sequence[Island]) -> None:
        """The losers' members take the winner's actor.

        After a contest of shapes, each keeps the genes that it is being judged on, and its values. After a restart, its
        genes and its values are those of a policy that has lost, so it becomes a child of the winner's leader.
        """
        is_restart = any(island.challenge and island.challenge.kind == "restart" for island in (winner, *losers))
        peers = self._parents(winner)
        for island in losers:
            for number in island.members:
                if is_restart or number in self._plan.children or number not in self._scored[island.number]:
                    genes = self._halfway_genes(number, winner.leader)
                    self._add_child(number, Child(winner.leader, genes, critics=peers, mutates_weights=True))
                else:
                    genes = self._measured.members[number].genes
                    self._plan.children[number] = Child(winner.leader, genes, critics=peers, keeps_values=True)
            winner.members = sorted(winner.members + island.members)
            block.islands.remove(island)
        winner.challenge, block.last_merge = None, self._progress
        self._plan.resets_envs.update(winner.members)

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

    def _mutated_genes(self, number: int, parent: int) -> Genes:
        rng = self._rng(Stream.MUTATION, number)
        return mutate_genes(self._measured.members[parent], self._config, self._templates, rng)

    def _halfway_genes(self, number: int, parent: int) -> Genes:
        genes = self._mutated_genes(number, parent)
        if not self._config.evolution.gene_rate:
            return genes
        return with_discounts_halfway(genes, self._measured.members[number].genes, self._config)

    def _rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        return seeding.generator(self._config.train.seed, stream, self._measured.generation, member)
