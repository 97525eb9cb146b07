"""Mutations of genes, weights and architecture, within a cap on compute."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from evopuffer.config.evolution import WeightsConfig
from evopuffer.config.genes import Change, ShapeChange
from evopuffer.config.ppo import PPOConfig
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.networks.forward import Inputs, layer_outputs, mlp_inputs
from evopuffer.networks.member import Genes, Member, Network
from evopuffer.networks.spec import PARTS, Floats, NetworkSpec, Part, Templates, bias_name, weight_name
from evopuffer.pbt.architecture import MutationContext, mutate_architecture, replay_change
from evopuffer.pbt.genes import clamp_minibatch_size, mutated, searched_genes

Record = dict[str, Any]
"""One mutation, as lineage.jsonl holds it."""

CalibrationBatches = Mapping[str, Inputs]
"""For each agent group, raw inputs that a member has seen lately. Layers are refitted on them."""

# This many changes of shape are drawn, in search of one that the cap on compute allows.
_SHAPE_ATTEMPTS = 4
# The loss and the handling of a sample take about as long as this many multiplications, whatever the network.
_MULTIPLICATIONS_PER_SAMPLE = 4000


def mutate_genes(parent: Member, config: Config, templates: Templates, rng: np.random.Generator) -> Genes:
    """Move each gene with the probability `evolution.gene_rate`, and at least one unless that is 0."""
    genes, rate = parent.genes, config.evolution.gene_rate
    moves = {name: mutated(gene, genes[name], rng) for name, gene in searched_genes(config).items() if name in genes}
    alone = {name: clamp_minibatch_size({**genes, name: value}, config) for name, value in moves.items()}
    movable = [
        name
        for name, moved in alone.items()
        if moved != genes and _is_affordable(replace(parent, genes=moved), parent, config, templates)
    ]
    chosen = [name for name in movable if rng.random() < rate]
    if not chosen and movable and rate > 0:
        chosen = [movable[rng.integers(len(movable))]]
    return affordable_genes(parent, {name: moves[name] for name in chosen}, config, templates)


def affordable_genes(member: Member, moves: Genes, config: Config, templates: Templates) -> Genes:
    """Return the member's genes after those of the moves that, with the ones before them, keep to `max_cost`."""
    genes = member.genes
    for name, value in moves.items():
        moved = clamp_minibatch_size({**genes, name: value}, config)
        if _is_affordable(replace(member, genes=moved), member, config, templates):
            genes = moved
    return genes


def with_mutated_weights(
    member: Member, calibration: CalibrationBatches, rng: np.random.Generator, config: Config, templates: Templates
) -> tuple[Member, list[Record]]:
    records = []
    for group, context in _contexts(member, calibration, rng, config, templates).items():
        network, changes = mutate_weights(member.models[group].network, context, config.evolution.weights)
        member = member.with_network(group, network)
        records += _in_group(changes, group, member)
    return member, records


def with_mutated_shape(
    member: Member,
    genes: Sequence[Genes],
    calibration: CalibrationBatches,
    rng: np.random.Generator,
    config: Config,
    templates: Templates,
    only_grows: bool = False,
) -> tuple[Member, list[Record]]:
    """Change the shape of each of the member's networks, in a way that is affordable under every set of `genes`."""
    parents, records = [replace(member, genes=own) for own in genes], []
    for group, context in _contexts(member, calibration, rng, config, templates).items():
        for _ in range(_SHAPE_ATTEMPTS):
            network, changes = mutate_architecture(
                member.models[group].network, replace(context, only_grows=only_grows)
            )
            candidate = member.with_network(group, network)
            if all(_is_affordable(replace(candidate, genes=one.genes), one, config, templates) for one in parents):
                member = candidate
                records += _in_group(changes, group, member)
                break
    return member, records


def with_scheduled_shape(
    member: Member,
    changes: Sequence[Change],
    calibration: CalibrationBatches,
    rng: np.random.Generator,
    config: Config,
    templates: Templates,
) -> tuple[Member, list[Record]]:
    contexts, records = _contexts(member, calibration, rng, config, templates), []
    for change in changes:
        try:
            member, made = _with_shape_changes(member, change.shape, contexts)
        except ValueError as error:
            raise ConfigError(f"evolution.schedule, at {change.at:g}: {error}") from None
        records += made
    return member, records


def check_schedule(member: Member, config: Config, templates: Templates) -> None:
    """Make every scheduled change once on blank inputs, so that an impossible one is refused before training."""
    blank = {
        group: Inputs(
            np.zeros((2, spec.row_size), np.float32),
            np.zeros((2, spec.pixel_bytes), np.uint8),
            np.zeros((2, *spec.recurrent_shape), np.float32),
        )
        for group, spec in member.specs.items()
    }
    with_scheduled_shape(member, config.evolution.schedule, blank, np.random.default_rng(0), config, templates)


def gene_records(before: Genes, after: Genes) -> list[Record]:
    return [
        {"kind": "hyperparameter", "gene": name, "from": before.get(name), "to": value}
        for name, value in after.items()
        if value != before.get(name)
    ]


def mutate_weights(network: Network, context: MutationContext, config: WeightsConfig) -> tuple[Network, list[Record]]:
    """Reset dormant units and add noise, as configured. Only the MLPs change, and never a trunk."""
    records = []
    for part in PARTS if config.dormant else ():
        features = mlp_inputs(network, part, context.inputs, context.encoder)
        network, units = reset_dormant(network, part, features, config.dormant, context.rng)
        if units:
            records.append({"kind": "weights", "operation": "reset_dormant", "network": part, "units": units})
    if config.noise:
        network = add_noise(network, config.noise, context.rng)
        records.append({"kind": "weights", "operation": "noise", "network": "actor", "size": config.noise})
    return network, records


def add_noise(network: Network, size: float, rng: np.random.Generator) -> Network:
    """Only the actor gets noise, because noise in the critic would explore nothing."""
    weights = dict(network.weights)
    for layer in range(len(network.spec.layers("actor"))):
        weight = weights[weight_name("actor", layer)]
        deviation = np.float32(size) * np.sqrt(np.square(weight).mean())
        weights[weight_name("actor", layer)] = weight + deviation * rng.standard_normal(weight.shape, np.float32)
    return replace(network, weights=weights)


def reset_dormant(
    network: Network, part: Part, features: Floats, threshold: float, rng: np.random.Generator
) -> tuple[Network, int]:
    """Reinitialize dormant units, as ReDo does (Sokar et al., 2023), and also return how many there were.

    Here a unit is dormant if it hardly varies, which covers a saturated tanh as well as a dead ReLU. Its mean goes into
    the next layer's bias, so the outputs change only by the little that it did vary.
    """
    sets = {
        key: {name: tensor.copy() for name, tensor in tensors.items()} for key, tensors in network.tensor_sets.items()
    }
    weights = sets["weights"]
    count = 0
    # The last layer goes first, so that its new random weights do not reconnect a unit that was reset before it.
    for layer, activations in reversed(list(enumerate(layer_outputs(network.spec, weights, part, features)[:-1]))):
        variation = activations.std(axis=0)
        units = np.flatnonzero(variation < threshold * variation.mean())
        incoming, bias, outgoing = weight_name(part, layer), bias_name(part, layer), weight_name(part, layer + 1)
        weights[bias_name(part, layer + 1)] += weights[outgoing][:, units] @ activations[:, units].mean(axis=0)
        for tensors in sets.values():
            tensors[incoming][units] = tensors[bias][units] = tensors[outgoing][:, units] = 0
        inputs = weights[incoming].shape[1]
        weights[incoming][units] = rng.standard_normal((len(units), inputs)) / np.sqrt(inputs)
        count += len(units)
    return Network.from_tensor_sets(network.spec, sets), count


def relative_cost(member: Member, config: PPOConfig, templates: Templates) -> float:
    return update_cost(config.with_genes(member.genes), member.specs.values(), config, templates)


def update_cost(ppo: PPOConfig, specs: Iterable[NetworkSpec], config: PPOConfig, templates: Templates) -> float:
    """Return the arithmetic of an update under `ppo`, where 1 is that of the config's own settings and networks.

    It is counted and not timed, because a clock would make runs unrepeatable.
    """

    def cost(ppo: PPOConfig, specs: Iterable[NetworkSpec]) -> float:
        return sum(
            ppo.passes(spec.is_mlp) * (_MULTIPLICATIONS_PER_SAMPLE + _multiplications(spec)) / spec.action_repeat
            for spec in specs
        )

    return cost(ppo, specs) / cost(config, (template.spec for template in templates.values()))


def _contexts(
    member: Member, calibration: CalibrationBatches, rng: np.random.Generator, config: Config, templates: Templates
) -> dict[str, MutationContext]:
    contexts = {}
    for group, model in member.models.items():
        inputs = calibration[group]._replace(features=model.scaler(calibration[group].features))
        contexts[group] = MutationContext(inputs, config.evolution.architecture, rng, templates[group].encoder)
    return contexts


def _is_affordable(member: Member, parent: Member, config: Config, templates: Templates) -> bool:
    limit = max(config.evolution.max_cost or math.inf, relative_cost(parent, config.ppo, templates))
    return relative_cost(member, config.ppo, templates) <= limit


def _multiplications(spec: NetworkSpec) -> int:
    """Count one forward pass. It uses a weight once, or a convolution's weight at every place of its output."""
    total = 0
    for name, shape in spec.shapes().items():
        _, kind, *place = (*name.split("."), "")
        uses = 1
        if spec.trunk and kind == "conv":
            uses = math.prod(spec.trunk.feature_map_shapes(int(place[0]))[int(place[1]) + 1][1:])
        total += uses * math.prod(shape)
    return total


def _with_shape_changes(
    member: Member, changes: Sequence[ShapeChange], contexts: Mapping[str, MutationContext]
) -> tuple[Member, list[Record]]:
    records = []
    for change in changes:
        for group in [change.group] if change.group else contexts:
            if group not in contexts:
                raise ValueError(f"there is no group '{group}'; the groups are {', '.join(contexts)}")
            network, record = replay_change(member.models[group].network, change, contexts[group])
            member = member.with_network(group, network)
            records += _in_group([record], group, member)
    return member, records


def _in_group(records: list[Record], group: str, member: Member) -> list[Record]:
    return [record | {"group": group} for record in records] if len(member.models) > 1 else records
