"""The members that a search starts with: their genes and their new networks, or those of an earlier run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from evopuffer import seeding
from evopuffer.config.ppo import HYPERPARAMETERS, PPOConfig
from evopuffer.config.schema import Config
from evopuffer.config.sections import NetworkConfig
from evopuffer.envs.spaces.agents import AgentSpec
from evopuffer.networks.member import Genes, Member, Model, Network, new_network
from evopuffer.networks.normalizer import Moments
from evopuffer.networks.spec import NetworkSpec, Templates, is_critics_own
from evopuffer.pbt.critics import nearest_discount, with_critic_of, with_genes
from evopuffer.pbt.genes import (
    DISCOUNTS,
    apply_shape_genes,
    clamp_minibatch_size,
    configured_genes,
    latin_hypercube,
    searched_genes,
    varied_genes,
)
from evopuffer.pbt.mutation import affordable_genes
from evopuffer.seeding import Stream

# An island's members start on the config's genes times these factors, which for a discount multiply 1 - x. Random
# draws would mostly be worse than the config, and would seldom pair a high gamma with the high gae_lambda it needs.
_VARIATIONS: Sequence[Mapping[str, float]] = (
    {},
    {"gamma": 0.2, "gae_lambda": 0.4},
    {"gamma": 3, "gae_lambda": 2, "entropy_coef": 3},
    {"learning_rate": 2, "epochs": 1.5, "critic_epochs": 1 / 3},
)


def initial_population(config: Config, agent_spec: AgentSpec, templates: Templates) -> list[Member]:
    values = _initial_values(config, next(iter(templates.values())).spec)
    members = []
    for island in config.population.islands():
        for number in island:
            specs = {group: apply_shape_genes(values[number], template.spec) for group, template in templates.items()}
            models = {}
            for group, network in _new_networks(specs, number, island, 0, config, templates).items():
                standardized = agent_spec.codecs[group].normalized_size if config.ppo.normalize_observations else 0
                added = network.spec.inputs - network.spec.observation_size
                observations = Moments.empty(standardized + added) if standardized else None
                models[group] = Model(network, observations, Moments.empty(1) if config.ppo.normalize_rewards else None)
            # A gene whose own value would cost too much keeps the config's.
            member = Member(number, values[0], models)
            own = {name: value for name, value in values[number].items() if name in HYPERPARAMETERS}
            genes = affordable_genes(member, own, config, templates)
            members.append(replace(member, genes=genes))
    return members


def restarted(
    member: Member,
    specs: Mapping[str, NetworkSpec],
    island: Sequence[int],
    generation: int,
    config: Config,
    templates: Templates,
) -> Member:
    """Return a member of a restarted island, with new normalizers and new networks of the shapes `specs`."""
    models = {}
    for group, network in _new_networks(specs, member.number, island, generation, config, templates).items():
        old = member.models[group]
        added = network.spec.inputs - old.network.spec.inputs
        observations = old.observation_moments and Moments.empty(len(old.observation_moments.mean) + added)
        models[group] = Model(network, observations, old.return_moments and Moments.empty(1))
    return replace(member, models=models)


def initial_discounts(config: Config, place: int) -> Genes:
    """Return the discounts that the member at this place of an island starts on."""
    genes = varied_genes(config, True, _VARIATIONS[place % len(_VARIATIONS)])
    return {name: genes[name] for name in DISCOUNTS if name in genes}


def warm_started(
    initial: Sequence[Member], donors: Sequence[Sequence[Member]], old_settings: PPOConfig, config: Config
) -> list[Member]:
    """Return the initial members with an earlier run's networks and genes.

    Each entry of `donors`, best first, is a member of that run and then the others of its island. An island's members
    take the actor of one donor, since they will average it, and each takes the critic with the nearest discount.
    """
    members = []
    for position, island in enumerate(config.population.islands()):
        donor, *peers = donors[position % len(donors)]
        for number in island:
            genes = initial[number].genes
            # Each donor's genes go to one member. Further members keep those of the initial population.
            if number < len(donors) and config.evolution.searches:
                # A setting that differs from the old run's is meant to replace the gene that grew from it.
                unchanged = [name for name in genes if getattr(config.ppo, name) == getattr(old_settings, name)]
                kept = {name: value for name, value in donors[number][0].genes.items() if name in unchanged}
                if kept.get("horizon") not in config.horizons:
                    kept.pop("horizon", None)
                genes = clamp_minibatch_size({**genes, **kept}, config)
            old = [replace(one, genes={"gamma": old_settings.gamma, **one.genes}) for one in (donor, *peers)]
            member = with_critic_of(old[0], nearest_discount(old, genes, config))
            members.append(replace(with_genes(member, genes, config), number=number))
    return members


def _initial_values(config: Config, spec: NetworkSpec) -> list[Mapping[str, Any]]:
    """Member 0 has the config's genes, and the first four of an island of several vary them. All else is drawn."""
    configured, size = configured_genes(config, spec.is_mlp), config.population.size
    if not config.evolution.searches:
        return [configured] * size
    rng = seeding.generator(config.train.seed, Stream.INITIAL_GENES)
    values = [{}, *latin_hypercube(searched_genes(config), size - 1, rng)]
    varied = {name for factors in _VARIATIONS for name in factors} | {"reuse_rollouts"}
    for island in config.population.islands():
        if len(island) > 1:
            for number, factors in zip(island, _VARIATIONS, strict=False):
                genes = varied_genes(config, spec.is_mlp, factors)
                values[number] |= {name: gene for name, gene in genes.items() if name in varied}
    return [configured, *(_shape_without_bottleneck(config, spec) | own for own in values[1:])]


def _shape_without_bottleneck(config: Config, spec: NetworkSpec) -> dict[str, Any]:
    """Return the default network's shape if the config's has a bottleneck, which mutation would first widen."""
    limits, hidden = config.evolution.architecture, NetworkConfig().hidden
    has_bottleneck = min((*spec.actor, *spec.critic, limits.min_width)) < limits.min_width
    if not (has_bottleneck and limits.rate and config.evolution.strategy == "tournament"):
        return {}
    width = min(max(*hidden, *spec.actor, limits.min_width), limits.max_width)
    return {"width": width, "depth": max(min(len(hidden), limits.max_depth), len(spec.actor))}


def _new_networks(
    specs: Mapping[str, NetworkSpec],
    number: int,
    island: Sequence[int],
    generation: int,
    config: Config,
    templates: Templates,
) -> dict[str, Network]:
    """Return a member's networks: the actors of its island's first member, and critics of its own."""

    def drawn_for(member: int) -> dict[str, Network]:
        rng = seeding.generator(config.train.seed, Stream.WEIGHTS, generation, member)
        return {
            group: new_network(spec, config.network, rng, templates[group].encoder) for group, spec in specs.items()
        }

    networks = drawn_for(island[0])
    # Errors that the members do not share cancel when their actors are averaged. With no gene to search, the members
    # share everything and are exactly one agent, which is the control for pooling itself.
    if number == island[0] or not searched_genes(config):
        return networks
    for group, own in drawn_for(number).items():
        critic = {name: tensor for name, tensor in own.weights.items() if is_critics_own(name)}
        networks[group] = replace(own, weights={**networks[group].weights, **critic})
    return networks
