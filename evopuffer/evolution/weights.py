"""Mutations of a network's weights that leave its shape alone. They reach the MLPs, and not a trunk."""

from dataclasses import replace
from typing import Any

import numpy as np

from evopuffer.config.evolution import WeightsConfig
from evopuffer.evolution.architecture import Theatre
from evopuffer.policy.forward import layer_outputs, mlp_inputs
from evopuffer.policy.network import PARTS, TENSOR_SETS, Floats, Network, Part, bias_name, weight_name


def mutate_weights(network: Network, theatre: Theatre, config: WeightsConfig) -> tuple[Network, list[dict[str, Any]]]:
    records = []
    for part in PARTS if config.dormant else ():
        features = mlp_inputs(network, part, theatre.inputs, theatre.encoder)
        network, units = reset_dormant(network, part, features, config.dormant, theatre.rng)
        if units:
            records.append({"kind": "weights", "operation": "reset_dormant", "network": part, "units": units})
    if config.noise:
        network = add_noise(network, config.noise, theatre.rng)
        records.append({"kind": "weights", "operation": "noise", "network": "actor", "size": config.noise})
    return network, records


def add_noise(network: Network, size: float, rng: np.random.Generator) -> Network:
    """To the actor alone: noise in the critic would explore nothing."""
    weights = dict(network.weights)
    for layer in range(len(network.spec.layers("actor"))):
        weight = weights[weight_name("actor", layer)]
        deviation = np.float32(size) * np.sqrt(np.square(weight).mean())
        weights[weight_name("actor", layer)] = weight + deviation * rng.standard_normal(weight.shape, np.float32)
    return replace(network, weights=weights)


def reset_dormant(
    network: Network, part: Part, features: Floats, threshold: float, rng: np.random.Generator
) -> tuple[Network, int]:
    """Also returns how many units were made anew.

    A unit is dormant if it hardly varies, as a dead ReLU and a saturated tanh both do not. Its mean goes into the
    next layer's bias, so the outputs change only by the little that it did vary.
    """
    weights, *adam = ({name: each.copy() for name, each in getattr(network, field).items()} for field in TENSOR_SETS)
    count = 0
    # Last layer first, so that a new unit's random weights do not give a say back to a new unit before it.
    for layer, activations in reversed(list(enumerate(layer_outputs(network.spec, weights, part, features)[:-1]))):
        variation = activations.std(axis=0)
        units = np.flatnonzero(variation < threshold * variation.mean())
        incoming, bias, outgoing = weight_name(part, layer), bias_name(part, layer), weight_name(part, layer + 1)
        weights[bias_name(part, layer + 1)] += weights[outgoing][:, units] @ activations[:, units].mean(axis=0)
        for tensors in (weights, *adam):
            tensors[incoming][units] = tensors[bias][units] = tensors[outgoing][:, units] = 0
        inputs = weights[incoming].shape[1]
        weights[incoming][units] = rng.standard_normal((len(units), inputs)) / np.sqrt(inputs)
        count += len(units)
    return Network(network.spec, weights, *adam), count
