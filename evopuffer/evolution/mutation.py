"""From a parent to a child."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evopuffer.config.schema import Config
from evopuffer.evolution.architecture import Theatre, mutate_architecture
from evopuffer.evolution.genes import gene_set
from evopuffer.policy.blueprint import Blueprint
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Genes, Member


@dataclass(frozen=True)
class Birth:
    generation: int
    """The first that the child trains in."""
    member: int
    parent: int
    mutations: list[dict[str, Any]]


def make_child(
    parent: Member,
    number: int,
    earlier_births: int,
    observations: Mapping[str, Inputs],
    config: Config,
    blueprint: Blueprint,
    rng: np.random.Generator,
) -> tuple[Member, list[dict[str, Any]]]:
    """A mutated copy with the parent's weights, Adam state and normalizers, and what was changed in it.

    `observations` are some that each of the parent's groups has lately met.
    """
    genes = _mutated_genes(parent.genes, config, rng)
    records: list[dict[str, Any]] = [
        {"kind": "hyperparameter", "gene": name, "from": parent.genes[name], "to": value}
        for name, value in genes.items()
        if value != parent.genes[name]
    ]
    learners, limits = dict(parent.learners), config.evolution.architecture
    # Dealt out evenly: a run has so few births that by chance some would never try another shape.
    if int((earlier_births + 1) * limits.rate + 0.5) > int(earlier_births * limits.rate + 0.5):
        for group, learner in parent.learners.items():
            inputs = observations[group]._replace(features=learner.scaler(observations[group].features))
            network, changes = mutate_architecture(learner.network, Theatre(inputs, limits, rng, blueprint.encoder))
            learners[group] = replace(learner, network=network)
            records += changes
    return Member(number, genes, learners), records


def _mutated_genes(genes: Genes, config: Config, rng: np.random.Generator) -> Genes:
    moves = {gene.name: gene.mutated(genes[gene.name], rng) for gene in gene_set(config)}
    movable = [name for name, value in moves.items() if value != genes[name]]
    chosen = [name for name in movable if rng.random() < config.evolution.gene_rate]
    if not chosen and movable and config.evolution.gene_rate > 0:
        chosen = [movable[rng.integers(len(movable))]]
    return {name: moves[name] if name in chosen else value for name, value in genes.items()}
