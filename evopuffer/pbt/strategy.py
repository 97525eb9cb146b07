"""Search strategies. A strategy chooses the initial population, the population's sizes, and each next generation.

A strategy is a pure function of its config and the history that it is given, so a resumed run decides as an unbroken
one would. To add one, subclass Strategy, list it in pbt/strategies.py, and allow its name in config/evolution.py.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from evopuffer import seeding
from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.config.schema import Config
from evopuffer.envs.spaces.agents import AgentSpec, Codecs
from evopuffer.networks.member import Genes, Member, Model, template_network
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import NetworkSpec, NetworkTemplate, Templates
from evopuffer.pbt.architecture import largest_spec
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.genes import (
    apply_shape_genes,
    clamp_minibatch_size,
    configured_genes,
    latin_hypercube,
    searched_genes,
)
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.mutation import Birth, CalibrationBatches, ChildPlan, gene_records, make_child, mutate_genes
from evopuffer.pbt.recombination import recombined
from evopuffer.pbt.selection import SelectionState, run_tournament
from evopuffer.seeding import Stream


@dataclass(frozen=True)
class History:
    """What a strategy knows when a generation has been measured."""

    members: Mapping[int, Member]
    fitness: Mapping[int, Fitness]
    templates: Templates
    generation: int
    """How many generations are finished."""
    next_size: int
    """The size that the budget gives the next generation. It is one of `population_sizes`."""
    schedule_progress: float
    """How far the run is through its schedules, from 0 to 1."""
    leader: int
    births: int
    last_birth: int
    """The last generation after which a child was born."""
    changes_made: int
    """How many changes of `evolution.schedule` have been made."""
    search: SearchState = field(default_factory=SearchState)
    is_stale: bool = False
    """Whether some of the fitness comes from episodes that ended before this generation."""
    steps: int = 0
    """How many env steps the run has taken."""
    earlier: Mapping[int, Member] = field(default_factory=dict)
    """The members as they were when the generation began."""


@dataclass(frozen=True)
class Plan:
    """The next generation. A survivor without an entry in `children` goes on unchanged."""

    survivors: list[int]
    """The members' numbers, in ascending order."""
    leader: int
    children: Mapping[int, ChildPlan] = field(default_factory=dict)
    changes_made: int = 0
    averages: Sequence[Mapping[int, float]] = ()
    """Sets of members that average their actors before any child is made, with each member's weight."""
    search: SearchState = field(default_factory=SearchState)
    resets_envs: Collection[int] | None = None
    """The members that start on new episodes. None means the children, so that all of their fitness is their own."""


class Strategy:
    """The base strategy is a random search: members start on different genes, and train to the end unchanged."""

    shares_experience = False
    """Whether members start on the same weights and learn from each other's rollouts."""
    selects = False
    """Whether fitness decides which members go on."""
    is_ensemble = False
    """Whether pooled members start on critics of their own, and shuffle the batch each in its own way."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def population_sizes(self) -> list[int]:
        """Return the sizes that the population goes through, largest first."""
        return [self.config.population.size]

    def initial_genes(self, spec: NetworkSpec) -> list[Mapping[str, Any]]:
        """Member 0 has the config's values, and the rest are spread over the genes' ranges."""
        config, rng = self.config, self._rng(Stream.INITIAL_GENES)
        others = latin_hypercube(searched_genes(config), config.population.size - 1, rng)
        return [configured_genes(config, spec.is_mlp), *others]

    def next(self, history: History) -> Plan:
        return Plan(list(history.members), history.leader)

    def final_plan(self, history: History) -> Plan:
        """Return the leader and the averages after the run's last generation. No child is made."""
        return Plan(list(history.members), history.leader)

    def largest_spec(self, spec: NetworkSpec) -> NetworkSpec:
        """Return the largest network that a member can grow from `spec`, for the estimate of memory."""
        return spec

    def initial_population(self, agent_spec: AgentSpec, templates: Templates) -> list[Member]:
        members = []
        for number, values in enumerate(self.initial_genes(next(iter(templates.values())).spec)):
            rng = self._rng(Stream.WEIGHTS, member=0 if self.shares_experience else number)
            models = {
                group: _new_model(template, agent_spec.codecs[group], values, self.config, rng)
                for group, template in templates.items()
            }
            genes = {name: value for name, value in values.items() if name in HYPERPARAMETERS}
            members.append(Member(number, clamp_minibatch_size(genes, self.config), models))
        return members

    def _rng(self, stream: Stream, generation: int = 0, member: int = 0) -> np.random.Generator:
        return seeding.generator(self.config.train.seed, stream, generation, member)


class Tournament(Strategy):
    """Population-based training (Jaderberg et al., 2017) with successive halving (Jamieson and Talwalkar, 2016).

    A member that clearly trails is replaced by a copy of a tournament's winner (exploit), whose genes and
    architecture are then mutated (explore).
    """

    shares_experience = True
    selects = True

    def next(self, history: History) -> Plan:
        config, generation = self.config, history.generation
        selection_state = SelectionState(history.leader, generation - history.last_birth, history.schedule_progress)
        selection_rng = self._rng(Stream.SELECTION, generation)
        outcome = run_tournament(history.fitness, history.next_size, selection_state, config.evolution, selection_rng)
        children = {}
        for birth, (number, parent) in enumerate(outcome.parents.items(), history.births):
            rng = self._rng(Stream.MUTATION, generation, number)
            genes = mutate_genes(history.members[parent], config, history.templates, rng)
            reshapes = self._is_reshaped(birth)
            children[number] = ChildPlan(parent, genes, rng, mutates_weights=True, mutates_architecture=reshapes)
        return Plan(outcome.survivors, outcome.leader, children)

    def largest_spec(self, spec: NetworkSpec) -> NetworkSpec:
        limits = self.config.evolution.architecture
        return largest_spec(spec, limits) if limits.rate and self.config.population.size > 1 else spec

    def _is_reshaped(self, birth: int) -> bool:
        """Changes of shape are spaced evenly. A run has so few births that by chance it might never try one."""
        rate = self.config.evolution.architecture.rate
        return int((birth + 1) * rate + 0.5) > int(birth * rate + 0.5)


class Replay(Strategy):
    """No search: every member has the config's values, and makes the changes that `evolution.schedule` lists."""

    def initial_genes(self, spec: NetworkSpec) -> list[Mapping[str, Any]]:
        return [configured_genes(self.config, spec.is_mlp)] * self.config.population.size

    def next(self, history: History) -> Plan:
        schedule = self.config.evolution.schedule
        # A resume with a larger budget sets the progress back, but undoes no change.
        due = max(sum(change.at <= history.schedule_progress for change in schedule), history.changes_made)
        changes, children = schedule[history.changes_made : due], {}
        for number, member in history.members.items():
            if changes and history.fitness[number].known:
                genes = member.genes
                for change in changes:
                    genes = clamp_minibatch_size({**genes, **change.genes}, self.config)
                rng = self._rng(Stream.MUTATION, history.generation, number)
                children[number] = ChildPlan(number, genes, rng, scheduled=changes)
        return Plan(list(history.members), history.leader, children, due)

    def largest_spec(self, spec: NetworkSpec) -> NetworkSpec:
        evolution = self.config.evolution
        return largest_spec(spec, evolution.architecture) if any(c.shape for c in evolution.schedule) else spec


def next_population(
    plan: Plan,
    history: History,
    calibration: Mapping[int, CalibrationBatches],
    gene_overrides: Mapping[int, Genes],
    config: Config,
) -> tuple[list[Member], list[Birth]]:
    """Average a plan's actors, make its children, and apply a program's overrides, which are recorded as births."""
    parents = dict(history.members)
    for weights in plan.averages:
        parents |= recombined(history.members, weights)
    members, births = {number: parents[number] for number in plan.survivors}, {}
    for number, child_plan in plan.children.items():
        parent, inputs = parents[child_plan.parent], calibration[child_plan.parent]
        members[number], records = make_child(parent, number, child_plan, inputs, config, history.templates)
        births[number] = Birth(history.generation + 1, number, child_plan.parent, records)
    for number in sorted(members.keys() & gene_overrides.keys()):
        genes = clamp_minibatch_size({**members[number].genes, **gene_overrides[number]}, config)
        if records := gene_records(members[number].genes, genes):
            birth = births.get(number, Birth(history.generation + 1, number, number, []))
            births[number] = replace(birth, mutations=birth.mutations + records)
            members[number] = replace(members[number], genes=genes)
    return list(members.values()), list(births.values())


def _new_model(
    template: NetworkTemplate, codecs: Codecs, values: Mapping[str, Any], config: Config, rng: np.random.Generator
) -> Model:
    standardized = codecs.normalized_size if config.ppo.normalize_observations else 0
    return Model(
        template_network(template, apply_shape_genes(values, template.spec), config.network, rng),
        Moments.empty(standardized) if standardized else None,
        Moments.empty(1) if config.ppo.normalize_rewards else None,
    )
