"""The default strategy: a tournament among members that learn from one batch and average their actors.

After each generation, within each island:
1. Each member's fitness becomes a z-score, which is added to the evidence on its genes.
2. The members with the leader's architecture average their actors (pbt/recombination.py).
3. A tournament on the evidence replaces a member that clearly trails by a child with mutated genes or a new shape.
Then an island that has stalled may be joined by a restarted one, or one of two may be dropped (pbt/islands.py).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evopuffer.config.schema import Config
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.networks.member import Genes, Member, template_network
from evopuffer.networks.spec import NetworkSpec, Templates, is_critics_own, weight_name
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.genes import configured_genes, searched_genes, varied_genes, with_discounts_halfway
from evopuffer.pbt.islands import Island, SearchState, mean_fitness
from evopuffer.pbt.mutation import ChildPlan, mutate_genes
from evopuffer.pbt.recombination import MAX_Z_SCORE, averaging_weights, outliers, z_scores
from evopuffer.pbt.selection import SelectionState, run_tournament
from evopuffer.pbt.strategy import History, Plan, Tournament
from evopuffer.seeding import Stream

# Members 1 to 3 start on the config's genes times these factors, which for a discount multiply 1 - x. Random draws
# would mostly be worse than the config, and would seldom pair a high gamma with the high gae_lambda it needs.
_VARIATIONS: Sequence[Mapping[str, float]] = (
    {"gamma": 0.2, "gae_lambda": 0.4},
    {"gamma": 3, "gae_lambda": 2, "entropy_coef": 3},
    {"learning_rate": 2, "epochs": 1.5, "critic_epochs": 1 / 3},
)
# The first layers of the members' critics start this many times as large, so that some fit finer detail than others.
_CRITIC_GAINS = (1.0, 2.5, 0.5, 1.5)
# A restarted island's members take turns at these. The learning rate makes up for the annealing so far.
_HIGH_GAMMA_RESTART: Sequence[Mapping[str, float]] = (
    {"gamma": 0.1, "gae_lambda": 0.2, "learning_rate": 2},
    {"gamma": 0.1, "gae_lambda": 0.2, "learning_rate": 3, "entropy_coef": 2},
)
_EXPLORING_RESTART: Sequence[Mapping[str, float]] = (
    {"learning_rate": 2, "entropy_coef": 6},
    {"gamma": 3, "gae_lambda": 2, "learning_rate": 2, "entropy_coef": 3},
)

_EVIDENCE_DECAY = 0.85
# This is the standard error of that moving average, if the z-scores are pure noise.
_EVIDENCE_ERROR = math.sqrt((1 - _EVIDENCE_DECAY) / (1 + _EVIDENCE_DECAY))
# That error is known, not estimated, so the tournament's t-test is given as many episodes as make it a z-test.
_EVIDENCE_EPISODES = 1000

# A new architecture has this many generations to take the lead. Until then it cannot be averaged with the others.
_TRIAL_GENERATIONS = 4
# No trial or restart begins after these points of the schedule, and two islands do not go on past the third.
_LAST_TRIAL, _LAST_RESTART, _LAST_RIVALRY = 0.7, 0.6, 0.8
# This limit is lifted once a restart has won, since that shows the task to have poor optima.
_MOST_RESTARTS = 2
_WINS_TO_TAKE_OVER = 2


@dataclass
class _Draft:
    """A plan while it is being made."""

    search: SearchState
    children: dict[int, ChildPlan] = field(default_factory=dict)
    averages: list[Mapping[int, float]] = field(default_factory=list)


class PooledTournament(Tournament):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        # Errors that the members do not share cancel when their actors are averaged. With no gene to search, the
        # members share everything and are exactly one agent, which is the control for pooling itself.
        self.is_ensemble = bool(searched_genes(config))

    def population_sizes(self) -> list[int]:
        return [self.config.population.size]

    def initial_population(self, agent_spec: AgentSpec, templates: Templates) -> list[Member]:
        members = super().initial_population(agent_spec, templates)
        return [
            self._with_own_critic(member, templates) if self.is_ensemble and member.number else member
            for member in members
        ]

    def initial_genes(self, spec: NetworkSpec) -> list[Mapping[str, Any]]:
        """Member 0 has the config's values, and the next three vary them. Other genes and members are drawn."""
        config, drawn = self.config, super().initial_genes(spec)
        varied = {name for factors in _VARIATIONS for name in factors} | {"reuse_rollouts"}
        members: list[Mapping[str, Any]] = [configured_genes(config, spec.is_mlp)]
        for factors, values in zip(_VARIATIONS, drawn[1:], strict=False):
            genes = varied_genes(config, spec.is_mlp, factors)
            members.append({**values, **{name: genes[name] for name in genes if name in varied}})
        members += drawn[len(members) :]
        return [members[0], *({**self._shape_without_bottleneck(spec), **values} for values in members[1:])]

    def next(self, history: History) -> Plan:
        draft = _Draft(history.search.model_copy(deep=True) if history.search.islands else _first_state(history))
        search, members = draft.search, history.members
        known = [[history.fitness[n] for n in island.numbers if history.fitness[n].known] for island in search.islands]
        for island, fitness in zip(search.islands, known, strict=True):
            if fitness:
                self._evolve(island, history, draft)
            if fitness and not history.is_stale:
                island.record(history.schedule_progress, mean_fitness(fitness).mean)
        before = [list(island.numbers) for island in search.islands]
        if len(search.islands) > 1:
            self._drop_weaker_island(known, history, draft)
        elif self._should_restart(history, search):
            self._restart(history, draft)

        # Episodes go on through a birth, which changes an actor no more than an update does. An LSTM's state does not
        # carry over to another shape, and an island's earlier rollouts do not carry over to other members.
        resets_envs = [
            number
            for number, child in draft.children.items()
            if members[number].first_spec.is_recurrent
            and (child.mutates_architecture or members[number].specs != members[child.parent].specs)
        ]
        if before != [island.numbers for island in search.islands]:
            resets_envs = list(members)
        children = dict(sorted(draft.children.items()))
        leader = search.islands[0].leader
        return Plan(list(members), leader, children, averages=draft.averages, search=search, resets_envs=resets_envs)

    def final_plan(self, history: History) -> Plan:
        return self.next(history)

    def _evolve(self, island: Island, history: History, draft: _Draft) -> None:
        search, members, generation = draft.search, history.members, history.generation
        fitness = {n: history.fitness[n] for n in island.numbers if history.fitness[n].known}
        scores = dict.fromkeys(fitness, 0.0) if history.is_stale else z_scores(fitness)
        same_shape = [members[n] for n in fitness if members[n].specs == members[island.leader].specs]
        outlying = outliers(same_shape, history.earlier) if same_shape else []
        scores |= dict.fromkeys(outlying, -MAX_Z_SCORE)
        for number, score in scores.items():
            search.evidence[number] += (1 - _EVIDENCE_DECAY) * (score - search.evidence[number])

        evidence = {
            n: Fitness(search.evidence[n], _EVIDENCE_ERROR, _EVIDENCE_EPISODES) if n in fitness else history.fitness[n]
            for n in island.numbers
        }
        state = SelectionState(island.leader, generation - history.last_birth, history.schedule_progress, False)
        rng = self._rng(Stream.SELECTION, generation, island.numbers[0])
        outcome = run_tournament(evidence, len(evidence), state, self.config.evolution, rng)
        island.leader = leader = outcome.leader
        if search.trials.pop(leader, None) is not None:
            # The new shape has won. The others take it, and keep the genes that they are being judged on.
            for number in island.numbers:
                if number != leader:
                    self._add_child(number, leader, history, draft, members[number].genes)
            return

        averaged = {number: score for number, score in scores.items() if number not in search.trials}
        draft.averages.append(averaging_weights(averaged, outlying if averaged.keys() - outlying else []))
        for number, born in list(search.trials.items()):
            if number in island.numbers and (number in outcome.parents or generation - born >= _TRIAL_GENERATIONS):
                self._add_child(number, leader, history, draft)
        for number, parent in outcome.parents.items():
            if number in draft.children:
                continue
            # A member on trial has no children, since they would spread its architecture.
            parent = parent if parent in averaged else leader
            may_reshape = not search.trials and history.schedule_progress < _LAST_TRIAL
            if may_reshape and self._is_reshaped(history.births + len(draft.children)):
                self._add_trial(number, parent, history, draft)
            else:
                self._add_child(number, parent, history, draft)

    def _add_child(self, number: int, parent: int, history: History, draft: _Draft, genes: Genes | None = None) -> None:
        """The child has the given genes, or else a mutation of its parent's, on which there is no evidence yet."""
        rng = self._rng(Stream.MUTATION, history.generation, number)
        if genes is None:
            genes = mutate_genes(history.members[parent], self.config, history.templates, rng)
            if self.config.evolution.gene_rate:
                genes = with_discounts_halfway(genes, history.members[number].genes, self.config)
            draft.search.evidence[number] = 0.0
        draft.children[number] = ChildPlan(parent, genes, rng, mutates_weights=True)
        draft.search.trials.pop(number, None)

    def _add_trial(self, number: int, parent: int, history: History, draft: _Draft) -> None:
        """The child keeps its parent's genes, so that a change of shape spreads only on its own merit."""
        rng = self._rng(Stream.MUTATION, history.generation, number)
        genes = history.members[parent].genes
        draft.children[number] = ChildPlan(parent, genes, rng, mutates_weights=True, mutates_architecture=True)
        draft.search.evidence[number] = draft.search.evidence[parent]
        draft.search.trials[number] = history.generation

    def _should_restart(self, history: History, search: SearchState) -> bool:
        """New weights would lose what a curriculum, a warm start or an expert has taught."""
        config, progress = self.config, history.schedule_progress
        is_allowed = config.evolution.gene_rate > 0 and not (
            config.curriculum.resolved_stages() or config.starts_trained
        )
        is_due = config.evolution.restart_after is not None and history.steps >= config.evolution.restart_after
        main = search.islands[0]
        has_time = (search.restarts < _MOST_RESTARTS or main.is_restarted) and progress <= _LAST_RESTART
        return is_allowed and is_due and has_time and main.has_stalled(progress)

    def _restart(self, history: History, draft: _Draft) -> None:
        search, main = draft.search, draft.search.islands[0]
        rivals = [number for number in main.numbers if number != main.leader]
        rivals.sort(key=lambda n: (n not in draft.children and n not in search.trials, search.evidence[n]))
        numbers = sorted(rivals[: len(main.numbers) // 2])
        # Early selection is biased toward a low gamma, so a high one is tried for as long as it wins.
        variations = _HIGH_GAMMA_RESTART if not search.restarts or main.is_restarted else _EXPLORING_RESTART
        leader = history.members[main.leader]
        for place, number in enumerate(numbers):
            factors = variations[place % len(variations)]
            genes = {**leader.genes, **varied_genes(self.config, leader.first_spec.is_mlp, factors)}
            # The members' generators are alike, which gives them the same new weights.
            rng = self._rng(Stream.WEIGHTS, history.generation)
            draft.children[number] = ChildPlan(main.leader, genes, rng, reinitializes=True)
            search.evidence[number] = 0.0
            search.trials.pop(number, None)
        main.numbers = [number for number in main.numbers if number not in numbers]
        search.islands.append(Island(numbers=numbers, leader=numbers[0], began=history.schedule_progress))
        search.restarts += 1

    def _drop_weaker_island(self, fitness: Sequence[Sequence[Fitness]], history: History, draft: _Draft) -> None:
        """Drop one of the two islands, if it is time to. Its members become children of the other's leader."""
        (main, rival), progress = draft.search.islands, history.schedule_progress
        if all(fitness) and not history.is_stale:
            main_fitness, rival_fitness = map(mean_fitness, fitness)
            rival.record_lead(rival_fitness, main_fitness, self.config.evolution.noise_gate)
        if not all(fitness):
            winner = main if fitness[0] else rival
        elif rival.wins >= _WINS_TO_TAKE_OVER:
            winner = rival
        elif progress >= _LAST_RIVALRY or rival.has_stalled(progress):
            # The older island has had more training, so its fitness is the less likely to be luck.
            winner = rival if rival.leads_clearly(self.config.evolution.noise_gate) else main
        else:
            return
        for number in (rival if winner is main else main).numbers:
            self._add_child(number, winner.leader, history, draft)
        winner.numbers, winner.wins, winner.leads = sorted(history.members), 0, []
        draft.search.islands = [winner]

    def _with_own_critic(self, member: Member, templates: Templates) -> Member:
        rng = self._rng(Stream.WEIGHTS, member=member.number)
        for group, model in member.models.items():
            network = model.network
            new = template_network(templates[group], network.spec, self.config.network, rng)
            critic = {name: tensor for name, tensor in new.weights.items() if is_critics_own(name)}
            if network.spec.is_mlp:
                critic[weight_name("critic", 0)] *= _CRITIC_GAINS[member.number % len(_CRITIC_GAINS)]
            member = member.with_network(group, replace(network, weights={**network.weights, **critic}))
        return member

    def _shape_without_bottleneck(self, spec: NetworkSpec) -> dict[str, int]:
        """Return the default network's shape if the config's has a bottleneck, which mutation would first widen."""
        limits, hidden = self.config.evolution.architecture, NetworkConfig().hidden
        if not limits.rate or min((*spec.actor, *spec.critic, limits.min_width)) >= limits.min_width:
            return {}
        width = min(max(*hidden, *spec.actor, limits.min_width), limits.max_width)
        return {"width": width, "depth": max(min(len(hidden), limits.max_depth), len(spec.actor))}


def _first_state(history: History) -> SearchState:
    """The first leader has the commonest architecture, and any other is on trial."""
    specs = [member.specs for member in history.members.values()]
    leader = max(history.members.values(), key=lambda member: specs.count(member.specs))
    search = SearchState(
        evidence=dict.fromkeys(history.members, 0.0),
        trials={number: 0 for number, member in history.members.items() if member.specs != leader.specs},
    )
    search.islands.append(Island(numbers=list(history.members), leader=leader.number))
    return search
