"""From a parent to a child."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.evolution.architecture import Theatre, mutate_architecture
from evopuffer.evolution.cost import relative_cost
from evopuffer.evolution.genes import mutated, searched_genes, within_a_rollout
from evopuffer.evolution.weights import mutate_weights
from evopuffer.policy.blueprint import Blueprints
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Genes, Member
from evopuffer.policy.network import Network

Record = dict[str, Any]

# Changes of shape that are drawn, in search of one that the cap on compute allows.
_SHAPE_ATTEMPTS = 4


@dataclass(frozen=True)
class Birth:
    generation: int
    """The first that the child trains in."""
    member: int
    parent: int
    mutations: list[Record]


def make_child(
    parent: Member,
    number: int,
    earlier_births: int,
    observations: Mapping[str, Inputs],
    config: Config,
    blueprints: Blueprints,
    rng: np.random.Generator,
) -> tuple[Member, list[Record]]:
    """A mutated copy with the parent's weights, Adam state and normalizers, and what was changed in it.

    `observations` are some that each of the parent's groups has lately met.
    """
    evolution = config.evolution

    def is_affordable(member: Member) -> bool:
        own, parents = (relative_cost(each, config.ppo, blueprints) for each in (member, parent))
        return evolution.max_cost is None or own <= max(evolution.max_cost, parents)

    genes = _mutated_genes(parent.genes, config, rng, lambda genes: is_affordable(replace(parent, genes=genes)))
    child, records = Member(number, genes, parent.learners), gene_records(parent.genes, genes)
    # Dealt out evenly: a run has so few births that by chance some would never try another shape.
    rate = evolution.architecture.rate
    changes_shape = int((earlier_births + 1) * rate + 0.5) > int(earlier_births * rate + 0.5)
    for group in parent.learners:
        theatre = theatre_for(parent, group, observations[group], config, blueprints, rng)
        network, changes = mutate_weights(child.learners[group].network, theatre, evolution.weights)
        child, records = with_network(child, group, network), records + of_group(changes, group, parent)
        for _ in range(_SHAPE_ATTEMPTS * changes_shape):
            reshaped, changes = mutate_architecture(network, theatre)
            if is_affordable(candidate := with_network(child, group, reshaped)):
                child, records = candidate, records + of_group(changes, group, parent)
                break
    return child, records


def of_group(records: list[Record], group: str, member: Member) -> list[Record]:
    return [record | {"group": group} for record in records] if len(member.learners) > 1 else records


def gene_records(before: Genes, after: Genes) -> list[Record]:
    return [
        {"kind": "hyperparameter", "gene": name, "from": before.get(name), "to": value}
        for name, value in after.items()
        if value != before.get(name)
    ]


def theatre_for(
    member: Member, group: str, met: Inputs, config: Config, blueprints: Blueprints, rng: np.random.Generator
) -> Theatre:
    inputs = met._replace(features=member.learners[group].scaler(met.features))
    return Theatre(inputs, config.evolution.architecture, rng, blueprints[group].encoder)


def with_network(member: Member, group: str, network: Network) -> Member:
    return replace(member, learners={**member.learners, group: replace(member.learners[group], network=network)})


def _mutated_genes(
    genes: Genes, config: Config, rng: np.random.Generator, is_affordable: Callable[[Genes], bool]
) -> Genes:
    moves = {name: mutated(gene, genes[name], rng) for name, gene in searched_genes(config).items() if name in genes}
    alone = {name: within_a_rollout({**genes, name: value}, config) for name, value in moves.items()}
    movable = [name for name, moved in alone.items() if moved != genes and is_affordable(moved)]
    chosen = [name for name in movable if rng.random() < config.evolution.gene_rate]
    if not chosen and movable and config.evolution.gene_rate > 0:
        chosen = [movable[rng.integers(len(movable))]]
    return within_a_rollout({**genes, **{name: moves[name] for name in chosen}}, config)
