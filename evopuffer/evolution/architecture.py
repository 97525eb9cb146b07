"""Which changes of shape a network may undergo, and choosing among them."""

from typing import Any

import numpy as np

from evopuffer.config.schema import ArchitectureConfig
from evopuffer.policy.network import PARTS, Floats, Network, Part

OPERATIONS = ("wider", "narrower", "deeper", "shallower")

_WIDTH_FACTOR = 1.5


def mutate_architecture(
    network: Network, features: Floats, limits: ArchitectureConfig, rng: np.random.Generator
) -> tuple[Network, list[dict[str, Any]]]:
    """Apply one operation to the actor and to the critic, wherever the limits leave it room."""
    options = {
        operation: [(part, layers) for part in PARTS if (layers := _open_layers(network, part, operation, limits))]
        for operation in OPERATIONS
    }
    possible = [operation for operation in OPERATIONS if options[operation]]
    if not possible:
        return network, []
    operation, position = possible[rng.integers(len(possible))], rng.random()
    records = []
    for part, layers in options[operation]:
        before = network.spec.hidden(part)
        network = _apply(network, part, operation, layers[int(position * len(layers))], features, limits, rng)
        change = {"operation": operation, "network": part, "from": list(before), "to": list(network.spec.hidden(part))}
        records.append({"kind": "architecture", **change})
    return network, records


def _open_layers(network: Network, part: Part, operation: str, limits: ArchitectureConfig) -> list[int]:
    """The hidden layers that an operation could act on."""
    widths = network.spec.hidden(part)
    if operation == "wider":
        return [layer for layer, width in enumerate(widths) if width < limits.max_width]
    if operation == "narrower":
        return [layer for layer, width in enumerate(widths) if width > limits.min_width]
    has_room = len(widths) < limits.max_depth if operation == "deeper" else len(widths) > limits.min_depth
    return [len(widths) - 1] if has_room else []


def _apply(
    network: Network,
    part: Part,
    operation: str,
    layer: int,
    features: Floats,
    limits: ArchitectureConfig,
    rng: np.random.Generator,
) -> Network:
    # Imported on first use: it brings in torch and AgileRL, which take seconds and the fused engine needs neither.
    from evopuffer.policy import surgery

    width = network.spec.hidden(part)[layer]
    if operation == "wider":
        target = min(max(round(width * _WIDTH_FACTOR), width + 1), limits.max_width)
        return surgery.widen(network, part, layer, target - width, rng)
    if operation == "narrower":
        target = max(min(round(width / _WIDTH_FACTOR), width - 1), limits.min_width)
        return surgery.narrow(network, part, layer, width - target, features)
    if operation == "deeper":
        return surgery.deepen(network, part, features)
    return surgery.shallow(network, part, features)
