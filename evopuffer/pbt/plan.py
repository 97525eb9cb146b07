"""A plan for the next generation, which pbt/search.py decides on, and how it is carried out on the networks."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from evopuffer import seeding
from evopuffer.config.genes import Change, EnvGeneValues
from evopuffer.config.schema import Config
from evopuffer.networks.member import Genes, Member
from evopuffer.networks.spec import Templates
from evopuffer.pbt.constraints import Costs
from evopuffer.pbt.critics import (
    nearest_discount,
    refitted_to_trunk,
    with_critic_of,
    with_genes,
    with_networks_of,
    with_new_reward_scale,
)
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.genes import clamp_minibatch_size
from evopuffer.pbt.initial import restarted
from evopuffer.pbt.islands import SearchState
from evopuffer.pbt.mutation import (
    CalibrationBatches,
    Record,
    gene_records,
    with_mutated_shape,
    with_mutated_weights,
    with_scheduled_shape,
)
from evopuffer.pbt.recipes import Recipe, centred_on, spec_with, with_history, with_initial_noise
from evopuffer.pbt.recombination import recombined
from evopuffer.ppo.rollout import Trajectory
from evopuffer.seeding import Stream

RESTART = "restart"
"""The operation that lineage.jsonl records for a child on new weights."""


@dataclass(frozen=True)
class Measured:
    """What the search knows of a generation that has ended."""

    generation: int
    schedule_progress: float
    steps: int
    members: Mapping[int, Member]
    members_at_start: Mapping[int, Member]
    fitness: Mapping[int, Fitness]
    is_stale: bool
    """Whether some of the fitness comes from episodes that ended before this generation."""
    calibration: Mapping[int, CalibrationBatches]
    outdated: Collection[int] = ()
    """The members whose fitness comes from such episodes alone."""
    recent_steps: Mapping[int, Mapping[str, Trajectory]] = field(default_factory=dict)
    """Some of each member's latest steps, by agent group, unless they hold images or are on a device."""
    reward_declines: Mapping[int, float] = field(default_factory=dict)
    episode_length: int = 0
    """The longest of this generation."""
    lengths_vary: bool = True
    """Whether the episodes on this stage have differed in length."""
    has_replay: bool = False
    """Whether the run's steps are being kept for a Q-critic."""
    costs: Mapping[int, Costs] = field(default_factory=dict)
    returns: Mapping[int, Sequence[float]] = field(default_factory=dict)
    """The returns of the episodes that the costs are from."""


@dataclass(frozen=True)
class Child:
    """A member's replacement. It inherits its parent's weights, optimizer state and normalizers."""

    parent: int
    genes: Genes
    critics: Sequence[int] = ()
    """If there are any, it takes the critic of the one among these members that has the nearest discount."""
    keeps_values: bool = False
    """Whether its critic is refitted to the values of the member that it replaces."""
    is_restart: bool = False
    """Whether it takes only its parent's shape, and starts on new weights and normalizers."""
    mutates_weights: bool = False
    changes: Recipe = field(default_factory=dict)
    """What is new in its island's recipe."""
    env_genes: EnvGeneValues = field(default_factory=dict)
    """Its island's env genes, if they are not its parent's."""


@dataclass(frozen=True)
class Reshape:
    """A change of shape for all members of an island: these entries of `evolution.schedule`, or else a mutation."""

    members: Sequence[int]
    scheduled: Sequence[Change] = ()


class Average(NamedTuple):
    """These members of an island take the mean of their actors, which the outliers among them are left out of."""

    members: Sequence[int]
    outliers: Sequence[int]


@dataclass
class Plan:
    """The steps to the next generation, in the order in which they are taken."""

    search: SearchState
    averages: list[Average] = field(default_factory=list)
    children: dict[int, Child] = field(default_factory=dict)
    reshapes: list[Reshape] = field(default_factory=list)
    resets_envs: set[int] = field(default_factory=set)
    """The members that start on new episodes. They are always whole islands."""


class Birth(NamedTuple):
    """A row of lineage.jsonl."""

    generation: int
    """The first generation that the child trains in."""
    member: int
    parent: int
    mutations: list[Record]


def recipe_changes(mutations: Sequence[Record]) -> Recipe:
    return {mutation["gene"]: mutation["to"] for mutation in mutations if mutation["kind"] == "recipe"}


def env_gene_changes(mutations: Sequence[Record]) -> EnvGeneValues:
    return {mutation["gene"]: mutation["to"] for mutation in mutations if mutation["kind"] == "env"}


def averaged_members(plan: Plan, measured: Measured, templates: Templates) -> dict[int, Member]:
    """Return the members of the islands that average their actors, once they have."""
    members: dict[int, Member] = {}
    for numbers, outliers in plan.averages:
        calibration = measured.calibration[next(number for number in numbers if number not in outliers)]
        averaged = recombined([measured.members[number] for number in numbers], outliers)
        members |= refitted_to_trunk(averaged, measured.members, calibration, templates)
    return members


def next_population(
    plan: Plan, measured: Measured, gene_overrides: Mapping[int, Genes], config: Config, templates: Templates
) -> tuple[list[Member], list[Birth]]:
    """Average the actors, make the children, change the shapes, and apply a program's overrides of genes."""
    parents = {**measured.members, **averaged_members(plan, measured, templates)}
    members = dict(parents)
    births: dict[int, Birth] = {}

    def parent_of(number: int) -> int:
        return plan.children[number].parent if number in plan.children else number

    def record(number: int, mutations: list[Record]) -> None:
        births.setdefault(number, Birth(measured.generation + 1, number, parent_of(number), []))
        births[number].mutations.extend(mutations)

    for number in plan.children:
        members[number], mutations = _child(number, plan, parents, measured, config, templates)
        record(number, mutations)
    for reshape in plan.reshapes:
        calibration = measured.calibration[parent_of(reshape.members[0])]
        reshaped, mutations = _reshaped(reshape, plan, members, calibration, measured.generation, config, templates)
        members |= reshaped
        for number in reshaped:
            record(number, mutations)
    for number, overrides in gene_overrides.items():
        genes = clamp_minibatch_size({**members[number].genes, **overrides}, config)
        if genes != members[number].genes:
            record(number, gene_records(members[number].genes, genes))
            members[number] = with_genes(members[number], genes, config)
    return list(members.values()), [births[number] for number in sorted(births)]


def _child(
    number: int, plan: Plan, parents: Mapping[int, Member], measured: Measured, config: Config, templates: Templates
) -> tuple[Member, list[Record]]:
    child = plan.children[number]
    member, calibration = parents[child.parent], measured.calibration[child.parent]
    mutations = gene_records(member.genes, child.genes)
    if child.critics:
        member = with_critic_of(member, nearest_discount([parents[n] for n in child.critics], child.genes, config))
    if child.keeps_values:
        member = with_networks_of(parents[number], member, calibration, templates)
    member = replace(with_genes(member, child.genes, config), number=number)
    specs = {group: spec_with(spec, child.changes, config) for group, spec in member.specs.items()}
    mutations += [{"kind": "recipe", "gene": gene, "to": value} for gene, value in child.changes.items()]
    if child.env_genes:
        member = with_new_reward_scale(member, 0)
        mutations += [{"kind": "env", "gene": gene, "to": value} for gene, value in child.env_genes.items()]
    if child.is_restart:
        island = plan.search.island_of(number)
        config = with_initial_noise(config, island.recipe, member.first_spec)
        member = restarted(member, specs, island.members, measured.generation, config, templates)
        if island.recipe.get("exploration") == "less_noise":
            member = centred_on(member, measured.recent_steps.get(child.parent, {}))
        return member, [*mutations, {"kind": "weights", "operation": RESTART}]
    if child.mutates_weights:
        rng = seeding.generator(config.train.seed, Stream.WEIGHT_MUTATION, measured.generation, number)
        member, changes = with_mutated_weights(member, calibration, rng, config, templates)
        mutations += changes
    if specs != member.specs:
        member = with_history(member, specs, measured.recent_steps[child.parent])
    return member, mutations


def _reshaped(
    reshape: Reshape,
    plan: Plan,
    members: Mapping[int, Member],
    calibration: CalibrationBatches,
    generation: int,
    config: Config,
    templates: Templates,
) -> tuple[dict[int, Member], list[Record]]:
    """The first member changes shape, and the others take its networks. If no change is possible, none is returned."""
    first, *others = reshape.members
    rng = seeding.generator(config.train.seed, Stream.SHAPE, generation, first)
    if reshape.scheduled:
        new, mutations = with_scheduled_shape(members[first], reshape.scheduled, calibration, rng, config, templates)
    else:
        # All of the block will train on the new shape if it wins.
        block = plan.search.block_of(first)
        genes = [members[number].genes for number in block.members]
        # A challenger has a few generations, in which a smaller network at best recovers what it has lost.
        only_grows = plan.search.island_of(first).challenge is not None
        new, mutations = with_mutated_shape(members[first], genes, calibration, rng, config, templates, only_grows)
    if not mutations:
        return {}, []
    return {first: new} | {n: with_networks_of(members[n], new, calibration, templates) for n in others}, mutations
