"""Chooses architecture mutations within the configured limits. networks/surgery.py carries them out."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from evopuffer.config.evolution import ArchitectureConfig
from evopuffer.config.genes import ShapeChange
from evopuffer.networks.forward import Inputs, mlp_inputs, trunk_activations
from evopuffer.networks.member import Network
from evopuffer.networks.spec import PARTS, Conv, NetworkSpec, Part, TrunkSpec
from evopuffer.networks.surgery import (
    add_conv,
    can_remove,
    can_shrink_kernel,
    conv_at,
    deepen_mlp,
    grow_kernel,
    narrow_mlp,
    narrow_trunk,
    remove_conv,
    shallow_mlp,
    shrink_kernel,
    units_of,
    widen_mlp,
    widen_trunk,
)

if TYPE_CHECKING:
    from evopuffer.networks.encoder import Encoder

MLP_OPERATIONS = ("wider", "narrower", "deeper", "shallower")
_SHRINKING = ("narrower", "shallower", "fewer", "smaller")

_WIDTH_FACTOR = 1.5

# Without this minimum, a far too narrow hidden layer would need more mutations to grow than a run has.
_MIN_ADDED_UNITS = 32


@dataclass(frozen=True)
class MutationContext:
    inputs: Inputs
    """The calibration batch: normalized observations that the network has seen recently."""
    limits: ArchitectureConfig
    rng: np.random.Generator
    encoder: "Encoder | None" = None
    only_grows: bool = False


def mutate_architecture(network: Network, context: MutationContext) -> tuple[Network, list[dict[str, Any]]]:
    """Apply one random operation that the limits allow, either to the trunk or to the actor's and critic's MLPs."""
    spec, limits = network.spec, context.limits
    in_mlps = {
        operation: [(part, layers) for part in PARTS if (layers := _eligible_layers(spec, part, operation, limits))]
        for operation in MLP_OPERATIONS
    }
    in_trunk = trunk_options(spec.trunk, limits) if spec.trunk else {}
    possible = [operation for operation, places in (in_mlps | in_trunk).items() if places]
    if context.only_grows:
        possible = [operation for operation in possible if not operation.startswith(_SHRINKING)] or possible
    # No other change can help while a layer is a bottleneck.
    if min((*spec.actor, *spec.critic, limits.min_width)) < limits.min_width:
        possible = ["wider"]
    if not possible:
        return network, []
    operation, position = possible[context.rng.integers(len(possible))], context.rng.random()
    if operation in in_trunk:
        layer = in_trunk[operation][int(position * len(in_trunk[operation]))]
        network = change_trunk(network, operation, layer, context)
        return network, [_record(spec, network.spec, operation, layer)]
    for part, layers in in_mlps[operation]:
        network = _change_mlp(network, part, operation, layers[int(position * len(layers))], context)
    return network, [_record(spec, network.spec, operation, part) for part, _ in in_mlps[operation]]


def replay_change(network: Network, change: ShapeChange, context: MutationContext) -> tuple[Network, dict[str, Any]]:
    """Replay a change that `mutate_architecture` recorded. Raise ValueError if the change cannot be made."""
    spec, operation, place = network.spec, change.operation, change.network
    if spec.trunk and place in trunk_options(spec.trunk, context.limits).get(operation, []):
        outcomes = [change_trunk(network, operation, place, context)]
    elif place in PARTS and operation in MLP_OPERATIONS:
        layers = _eligible_layers(spec, place, operation, context.limits)
        outcomes = [_change_mlp(network, place, operation, layer, context) for layer in layers]
        outcomes += _resized(network, place, change, context)
    else:
        outcomes = []
    sizes = [_layer_shape(outcome.spec, operation, place) for outcome in outcomes]
    if change.to not in sizes:
        possible = f"it can give {' or '.join(map(str, sizes))}" if sizes else "the network has no room for it"
        raise ValueError(f"'{operation}' cannot make '{place}' {change.to}; within evolution.architecture, {possible}")
    changed = outcomes[sizes.index(change.to)]
    return changed, _record(spec, changed.spec, operation, place)


def trunk_options(trunk: TrunkSpec, limits: ArchitectureConfig) -> dict[str, list[str]]:
    """Return the trunk layers that each operation could act on."""
    places = {f"conv.{image}.{n}": (convs, n) for image, convs in enumerate(trunk.convs) for n in range(len(convs))}

    def where(condition: Callable[[tuple[Conv, ...], int], bool]) -> list[str]:
        return [layer for layer, place in places.items() if condition(*place)]

    return {
        "more_channels": where(lambda convs, n: convs[n].channels < limits.max_channels),
        "fewer_channels": where(lambda convs, n: convs[n].channels > limits.min_channels),
        "more_convolutions": where(lambda convs, n: n + 1 == len(convs) < limits.max_convolutions),
        "fewer_convolutions": where(can_remove),
        "larger_kernel": where(lambda convs, n: convs[n].kernel + 2 <= limits.max_kernel),
        "smaller_kernel": where(lambda convs, n: can_shrink_kernel(convs[n])),
        "wider_latent": ["latent"] * (0 < trunk.latent < limits.max_latent),
        "narrower_latent": ["latent"] * (trunk.latent > limits.min_width),
        "wider_lstm": ["lstm"] * (0 < trunk.lstm < limits.max_width),
        "narrower_lstm": ["lstm"] * (trunk.lstm > limits.min_width),
    }


def change_trunk(network: Network, operation: str, layer: str, context: MutationContext) -> Network:
    assert network.spec.trunk is not None
    limits, units = context.limits, units_of(network.spec.trunk, layer)
    activations = partial(trunk_activations, network, inputs=context.inputs, encoder=context.encoder)
    match operation:
        case "more_convolutions":
            return add_conv(network, int(layer.split(".")[1]))
        case "fewer_convolutions":
            return remove_conv(network, layer, activations)
        case "larger_kernel":
            return grow_kernel(network, layer)
        case "smaller_kernel":
            return shrink_kernel(network, layer)
        case "more_channels" | "wider_latent" | "wider_lstm":
            max_units = {"latent": limits.max_latent, "lstm": limits.max_width}.get(layer, limits.max_channels)
            return widen_trunk(network, layer, _units_to_add(units, max_units), context.rng)
    min_units = limits.min_channels if operation == "fewer_channels" else limits.min_width
    return narrow_trunk(network, layer, _units_to_remove(units, min_units), activations)


def largest_spec(spec: NetworkSpec, limits: ArchitectureConfig) -> NetworkSpec:
    """Return the largest spec that any sequence of mutations can reach."""

    def widths(start: tuple[int, ...]) -> tuple[int, ...]:
        return (max((*start, limits.max_width)),) * max(len(start), limits.max_depth) if start else ()

    def convs(start: tuple[Conv, ...]) -> tuple[Conv, ...]:
        added = start[-1]._replace(kernel=3, stride=1, padding=1)
        longest = (*start, *[added] * (limits.max_convolutions - len(start)))
        margins = [max(limits.max_kernel - conv.kernel, 0) // 2 for conv in longest]
        return tuple(
            Conv(max(conv.channels, limits.max_channels), conv.kernel + 2 * margin, conv.stride, conv.padding + margin)
            for conv, margin in zip(longest, margins, strict=True)
        )

    if trunk := spec.trunk:
        latent = trunk.latent and max(trunk.latent, limits.max_latent)
        lstm = trunk.lstm and max(trunk.lstm, limits.max_width)
        trunk = replace(trunk, convs=tuple(map(convs, trunk.convs)), latent=latent, lstm=lstm)
    return replace(spec, actor=widths(spec.actor), critic=widths(spec.critic), trunk=trunk)


def _resized(network: Network, part: Part, change: ShapeChange, context: MutationContext) -> list[Network]:
    """Return the changed network in a list, which is empty unless the change resizes one layer within the limits."""
    widths = network.spec.hidden(part)
    sign = {"wider": 1, "narrower": -1}.get(change.operation, 0)
    if not isinstance(change.to, list) or len(change.to) != len(widths):
        return []
    moves = [
        (layer, sign * (new - old))
        for layer, (old, new) in enumerate(zip(widths, change.to, strict=True))
        if new != old
    ]
    if len(moves) != 1 or moves[0][1] <= 0 or (sign > 0 and change.to[moves[0][0]] > context.limits.max_width):
        return []
    return [_change_mlp(network, part, change.operation, moves[0][0], context, moves[0][1])]


def _record(before: NetworkSpec, after: NetworkSpec, operation: str, place: str) -> dict[str, Any]:
    old, new = (_layer_shape(spec, operation, place) for spec in (before, after))
    return {"kind": "architecture", "operation": operation, "network": place, "from": old, "to": new}


def _layer_shape(spec: NetworkSpec, operation: str, layer: str) -> Any:
    if layer in PARTS:
        return list(spec.hidden(layer))
    assert spec.trunk is not None
    if operation.endswith("convolutions"):
        return len(spec.trunk.convs[int(layer.split(".")[1])])
    is_kernel = operation.endswith("kernel")
    return conv_at(spec.trunk, layer).kernel if is_kernel else units_of(spec.trunk, layer)


def _eligible_layers(spec: NetworkSpec, part: Part, operation: str, limits: ArchitectureConfig) -> list[int]:
    """Return the hidden layers of an MLP that an operation could act on."""
    widths = spec.hidden(part)
    if operation == "wider":
        too_narrow = [layer for layer, width in enumerate(widths) if width < limits.min_width]
        return too_narrow or [layer for layer, width in enumerate(widths) if width < limits.max_width]
    if operation == "narrower":
        return [layer for layer, width in enumerate(widths) if width > limits.min_width]
    has_room = 0 < len(widths) < limits.max_depth if operation == "deeper" else len(widths) > limits.min_depth
    return [len(widths) - 1] if has_room else []


def _change_mlp(
    network: Network, part: Part, operation: str, layer: int, context: MutationContext, units: int = 0
) -> Network:
    """Apply an operation to one MLP. A nonzero `units` overrides the usual number of units to add or remove."""
    width, limits = network.spec.hidden(part)[layer], context.limits
    if operation == "wider":
        units = units or _units_to_add(width, limits.max_width, _MIN_ADDED_UNITS)
        return widen_mlp(network, part, layer, units, context.rng)
    features = mlp_inputs(network, part, context.inputs, context.encoder)
    if operation == "narrower":
        return narrow_mlp(network, part, layer, units or _units_to_remove(width, limits.min_width), features)
    return (deepen_mlp if operation == "deeper" else shallow_mlp)(network, part, features)


def _units_to_add(units: int, max_units: int, min_added: int = 1) -> int:
    return min(max(round(units * _WIDTH_FACTOR), units + min_added), max_units) - units


def _units_to_remove(units: int, min_units: int) -> int:
    return units - max(min(round(units / _WIDTH_FACTOR), units - 1), min_units)
