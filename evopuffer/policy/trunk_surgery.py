"""Changes to a trunk's shape that keep what it has learned, and its Adam state with it.

Growth is exact. What is removed is replaced by its best linear estimate from what stays, on inputs that the network
has met. No change alters the height or width of a feature map, so nothing after it needs to know. Where actor and
critic each have a trunk, both change.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy.network import PARTS, TENSOR_SETS, Floats, Network, bias_name, initial_tensor, weight_name
from evopuffer.policy.regression import ridge_fit
from evopuffer.policy.trunk import Conv, TrunkSpec

Activations = Callable[[int], Mapping[str, Floats]]
"""`trunk_activations` for each copy of the trunk."""

_RIDGE = 1e-2


class _Reader(NamedTuple):
    """A weight that reads a layer's units: at the end of its first axis that its bias lacks."""

    weight: str
    bias: str


class _Patient:
    """A network's tensors while they are being changed."""

    def __init__(self, network: Network) -> None:
        assert network.spec.trunk is not None
        self.spec, self.trunk = network.spec, network.spec.trunk
        self.fields: dict[str, dict[str, NDArray[Any]]] = {name: dict(getattr(network, name)) for name in TENSOR_SETS}
        self.weights = self.fields["weights"]

    def change(self, name: str, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        """The same move for a weight and for its Adam state."""
        for tensors in self.fields.values():
            tensors[name] = change(tensors[name])

    def select(self, name: str, axis: int, units: int, kept: NDArray[np.int64], added: int = 0) -> None:
        """Of the last `units` along an axis, keep some, and add zeros after them."""
        before = self.weights[name].shape[axis] - units
        index, padding = np.append(np.arange(before), before + kept), [(0, 0)] * self.weights[name].ndim
        padding[axis] = (0, added)
        self.change(name, lambda tensor: np.pad(tensor.take(index, axis), padding))

    def redirect(self, reader: _Reader, matrix: NDArray[Any], offset: NDArray[Any]) -> Floats:
        """Where units = others @ matrix + offset: the weight that reads the others. The bias takes the offset."""
        bias = self.weights[reader.bias]
        rest, own = np.split(np.moveaxis(self.weights[reader.weight], bias.ndim, -1), [-len(offset)], axis=-1)
        self.weights[reader.bias] = (bias + (own @ offset).reshape(*bias.shape, -1).sum(-1)).astype(np.float32)
        return np.moveaxis(np.concatenate([rest, own @ matrix.T], -1), -1, bias.ndim).astype(np.float32)

    def writers(self, copy: int, layer: str) -> list[tuple[str, int]]:
        """The tensors that make a layer's units, with the axis that they lie along."""
        prefix = f"{self.trunk.owners[copy]}.{layer}."
        return [(name, 1 if layer == "lstm" else 0) for name in self.weights if name.startswith(prefix)]

    def readers(self, copy: int, layer: str) -> list[_Reader]:
        owner = self.trunk.owners[copy]
        if layer.startswith("conv"):
            image, number = map(int, layer.split(".")[1:])
            if number + 1 == len(self.trunk.convs[image]):
                return [_Reader(f"{owner}.latent.{image}.weight", f"{owner}.latent.bias")]
            return [_Reader(*(f"{owner}.conv.{image}.{number + 1}.{kind}" for kind in ("weight", "bias")))]
        if layer == "latent" and self.trunk.lstm:
            return [_Reader(f"{owner}.lstm.input.weight", f"{owner}.lstm.bias")]
        parts = PARTS if self.trunk.shared else PARTS[copy : copy + 1]
        own = [_Reader(f"{owner}.lstm.hidden.weight", f"{owner}.lstm.bias")] if layer == "lstm" else []
        return own + [_Reader(weight_name(part, 0), bias_name(part, 0)) for part in parts]

    def renumber(self, image: int, numbers: Mapping[int, int]) -> None:
        names = {
            f"{owner}.conv.{image}.{old}.{kind}": f"{owner}.conv.{image}.{new}.{kind}"
            for owner in self.trunk.owners
            for old, new in numbers.items()
            for kind in ("weight", "bias")
        }
        for tensors in self.fields.values():
            tensors.update({new: tensors[old] for old, new in names.items()})

    def network(self, trunk: TrunkSpec) -> Network:
        spec = replace(self.spec, trunk=trunk)
        return Network(
            spec,
            *(
                {name: np.asarray(self.fields[field][name], order="C") for name in spec.shapes()}
                for field in TENSOR_SETS
            ),
        )


def units_of(trunk: TrunkSpec, layer: str) -> int:
    """`layer` is `conv.<image>.<number>`, `latent` or `lstm`."""
    return conv_at(trunk, layer).channels if layer.startswith("conv") else getattr(trunk, layer)


def conv_at(trunk: TrunkSpec, layer: str) -> Conv:
    image, number = map(int, layer.split(".")[1:])
    return trunk.convs[image][number]


def widen(network: Network, layer: str, count: int, rng: np.random.Generator) -> Network:
    """The new units have random incoming weights, and no say in anything that was there."""
    patient = _Patient(network)
    units = units_of(patient.trunk, layer)
    for copy in range(len(patient.trunk.owners)):
        for reader in patient.readers(copy, layer):
            patient.select(reader.weight, patient.weights[reader.bias].ndim, units, np.arange(units), count)
        for name, axis in patient.writers(copy, layer):
            patient.select(name, axis, units, np.arange(units), count)
            new = np.moveaxis(patient.weights[name], axis, 0)[units:]
            new[...] = np.moveaxis(initial_tensor(name, patient.weights[name].shape, rng), axis, 0)[units:]
    return patient.network(_with_units(patient.trunk, layer, units + count))


def narrow(network: Network, layer: str, count: int, activations: Activations) -> Network:
    """Drop the units whose variation matters least to what reads them."""
    patient = _Patient(network)
    units = units_of(patient.trunk, layer)
    for copy in range(len(patient.trunk.owners)):
        seen, readers = activations(copy)[layer].reshape(-1, units), patient.readers(copy, layer)
        outgoing = [
            np.moveaxis(patient.weights[weight], patient.weights[bias].ndim, 0)[-units:] for weight, bias in readers
        ]
        use = seen.std(axis=0) * np.linalg.norm(np.hstack([each.reshape(units, -1) for each in outgoing]), axis=1)
        kept = np.sort(np.argsort(-use, kind="stable")[:-count])
        matrix, offset = ridge_fit(seen[:, kept], seen, np.eye(units)[kept], _RIDGE)
        for reader in readers:
            weight = patient.redirect(reader, matrix, offset)
            patient.select(reader.weight, patient.weights[reader.bias].ndim, units, kept)
            patient.weights[reader.weight] = weight
        for name, axis in patient.writers(copy, layer):
            patient.select(name, axis, units, kept)
    return patient.network(_with_units(patient.trunk, layer, units - count))


def add_conv(network: Network, image: int) -> Network:
    """A last convolution that passes its inputs on, which ReLU leaves as they are."""
    patient = _Patient(network)
    convs = patient.trunk.convs[image]
    channels, identity = convs[-1].channels, np.eye(convs[-1].channels, dtype=np.float32)
    for owner in patient.trunk.owners:
        name = f"{owner}.conv.{image}.{len(convs)}"
        for tensors in patient.fields.values():
            dtype = tensors[f"{owner}.latent.bias"].dtype
            tensors[f"{name}.weight"] = np.zeros((channels, channels, 3, 3), dtype)
            tensors[f"{name}.bias"] = np.zeros(channels, dtype)
        patient.weights[f"{name}.weight"][:, :, 1, 1] = identity
    return patient.network(_with_convs(patient.trunk, image, (*convs, Conv(channels, 3, 1, 1))))


def can_remove(convs: tuple[Conv, ...], number: int) -> bool:
    return number > 0 and convs[number].stride == 1 and convs[number].kernel == 2 * convs[number].padding + 1


def remove_conv(network: Network, layer: str, activations: Activations) -> Network:
    """One that keeps the size of its maps. What read it starts Adam afresh."""
    patient = _Patient(network)
    image, number = map(int, layer.split(".")[1:])
    convs = patient.trunk.convs[image]
    for copy in range(len(patient.trunk.owners)):
        found = activations(copy)
        before, after = (
            each.reshape(-1, each.shape[-1]) for each in (found[f"conv.{image}.{number - 1}"], found[layer])
        )
        # Drawn toward what the layer does to an even map.
        prior = patient.weights[f"{patient.trunk.owners[copy]}.{layer}.weight"].sum(axis=(2, 3)).T
        (reader,) = patient.readers(copy, layer)
        weight = patient.redirect(reader, *ridge_fit(before, after, prior, _RIDGE))
        patient.change(reader.weight, lambda tensor, shape=weight.shape: np.zeros(shape, tensor.dtype))  # type: ignore[misc]
        patient.weights[reader.weight] = weight
    patient.renumber(image, {later: later - 1 for later in range(number + 1, len(convs))})
    return patient.network(_with_convs(patient.trunk, image, (*convs[:number], *convs[number + 1 :])))


def grow_kernel(network: Network, layer: str) -> Network:
    """By a ring of zeros, with as much more padding."""
    patient = _Patient(network)
    for owner in patient.trunk.owners:
        patient.change(f"{owner}.{layer}.weight", lambda tensor: np.pad(tensor, ((0, 0), (0, 0), (1, 1), (1, 1))))
    conv = conv_at(patient.trunk, layer)
    return patient.network(_with_conv(patient.trunk, layer, kernel=conv.kernel + 2, padding=conv.padding + 1))


def can_shrink_kernel(conv: Conv) -> bool:
    return conv.padding > 0 and conv.kernel > 2


def shrink_kernel(network: Network, layer: str) -> Network:
    """The outer ring's weights move onto their inner neighbours, which is exact where the input is even."""
    patient = _Patient(network)
    for owner in patient.trunk.owners:
        weight = patient.weights[f"{owner}.{layer}.weight"] = patient.weights[f"{owner}.{layer}.weight"].copy()
        for view in (weight, weight.mT):
            view[:, :, 1] += view[:, :, 0]
            view[:, :, -2] += view[:, :, -1]
        patient.change(f"{owner}.{layer}.weight", lambda tensor: tensor[:, :, 1:-1, 1:-1])
    conv = conv_at(patient.trunk, layer)
    return patient.network(_with_conv(patient.trunk, layer, kernel=conv.kernel - 2, padding=conv.padding - 1))


def _with_units(trunk: TrunkSpec, layer: str, units: int) -> TrunkSpec:
    if layer.startswith("conv"):
        return _with_conv(trunk, layer, channels=units)
    return replace(trunk, latent=units) if layer == "latent" else replace(trunk, lstm=units)


def _with_conv(trunk: TrunkSpec, layer: str, **changes: int) -> TrunkSpec:
    image, number = map(int, layer.split(".")[1:])
    convs = trunk.convs[image]
    return _with_convs(trunk, image, (*convs[:number], convs[number]._replace(**changes), *convs[number + 1 :]))


def _with_convs(trunk: TrunkSpec, image: int, convs: tuple[Conv, ...]) -> TrunkSpec:
    return replace(trunk, convs=(*trunk.convs[:image], convs, *trunk.convs[image + 1 :]))
