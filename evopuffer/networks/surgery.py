"""Network surgery: changes of shape that keep what a network has learned, and its optimizer state with it.

Growth preserves the network's function, as in Net2Net (Chen, Goodfellow and Shlens, 2016). Whatever is removed is
replaced by its best linear estimate from what stays, fitted on a calibration batch of inputs that the network has seen.
No change alters the height or width of a feature map. Where actor and critic each have a trunk, both change.

AgileRL changes only the MLPs. Its convolutions have no padding, so a new layer or kernel size would change the size of
the feature maps, and lose the layer after them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.activations import ACTIVATIONS
from evopuffer.clock import off_the_clock
from evopuffer.networks.forward import layer_outputs
from evopuffer.networks.member import OPTIMIZER_SLOTS, Network, initial_tensor
from evopuffer.networks.spec import PARTS, Conv, Floats, Layer, Part, TrunkSpec, bias_name, weight_name

Activations = Callable[[int], Mapping[str, Floats]]
"""This maps the index of a trunk copy to its activations by layer, as `forward.trunk_activations` gives them."""

_TRUNK_RIDGE = 1e-2
_MLP_RIDGE = 0.1
# A new tanh layer is this times the identity, to stay where tanh is nearly linear. Much less would blow up the output
# weights that undo it, and with them the effect of every Adam step on the new layer.
_IDENTITY_GAIN = 0.5


def ridge_fit(
    inputs: NDArray[Any], targets: NDArray[Any], prior: NDArray[Any], ridge: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Fit `targets = inputs @ matrix + offset` by ridge regression toward `prior`, and return matrix and offset.

    `ridge` is relative to the mean variance of the inputs. A smaller one fits closer, but its large weights generalize
    worse.
    """
    centre = inputs.mean(axis=0, dtype=np.float64)
    centred = inputs - centre
    gram = centred.T @ centred
    penalty = (ridge * np.trace(gram) / len(gram) + 1e-8) * np.eye(len(gram))
    matrix = prior + np.linalg.solve(gram + penalty, centred.T @ (targets - inputs @ prior))
    return matrix, targets.mean(axis=0) - centre @ matrix


class _Consumer(NamedTuple):
    """A weight and bias that take a layer's units as input. The units are the last along the weight's input axis."""

    weight: str
    bias: str


class TensorEditor:
    """Holds a network's weights and optimizer state while they are being changed."""

    def __init__(self, network: Network) -> None:
        self.spec = network.spec
        self.sets: dict[str, dict[str, NDArray[Any]]] = {
            key: dict(tensors) for key, tensors in network.tensor_sets.items()
        }
        self.weights = self.sets["weights"]

    @property
    def trunk(self) -> TrunkSpec:
        assert self.spec.trunk is not None
        return self.spec.trunk

    def put(self, name: str, weight: Floats) -> None:
        """Add or replace a weight, with fresh optimizer state."""
        self.weights[name] = weight
        for slot, dtype in OPTIMIZER_SLOTS.items():
            self.sets[slot][name] = np.zeros(weight.shape, dtype)

    def rename(self, names: Mapping[str, str]) -> None:
        for tensors in self.sets.values():
            tensors.update({new: tensors[old] for old, new in names.items()})

    def change(self, name: str, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        """Apply the same change to a weight and to its optimizer state."""
        for tensors in self.sets.values():
            tensors[name] = change(tensors[name])

    def select(self, name: str, axis: int, units: int, kept: NDArray[np.int64], added: int = 0) -> None:
        """Keep the `kept` ones of the last `units` along an axis, and append `added` zeros."""
        before = self.weights[name].shape[axis] - units
        index = np.append(np.arange(before), before + kept)
        padding = [(0, 0)] * self.weights[name].ndim
        padding[axis] = (0, added)
        self.change(name, lambda tensor: np.pad(tensor.take(index, axis), padding))

    def redirect(self, consumer: _Consumer, matrix: NDArray[Any], offset: NDArray[Any]) -> Floats:
        """Given `units = others @ matrix + offset`, return the weight for `others`. The bias absorbs the offset."""
        bias = self.weights[consumer.bias]
        rest, old = np.split(np.moveaxis(self.weights[consumer.weight], bias.ndim, -1), [-len(offset)], axis=-1)
        self.weights[consumer.bias] = (bias + (old @ offset).reshape(*bias.shape, -1).sum(-1)).astype(np.float32)
        return np.moveaxis(np.concatenate([rest, old @ matrix.T], -1), -1, bias.ndim).astype(np.float32)

    def producers(self, copy: int, layer: str) -> list[tuple[str, int]]:
        """Return the names of the tensors that compute a layer's units, each with the axis that the units lie along."""
        prefix = f"{self.trunk.prefixes[copy]}.{layer}."
        return [(name, 1 if layer == "lstm" else 0) for name in self.weights if name.startswith(prefix)]

    def consumers(self, copy: int, layer: str) -> list[_Consumer]:
        prefix = self.trunk.prefixes[copy]
        if layer.startswith("conv"):
            image, number = map(int, layer.split(".")[1:])
            if number + 1 == len(self.trunk.convs[image]):
                return [_Consumer(f"{prefix}.latent.{image}.weight", f"{prefix}.latent.bias")]
            return [_Consumer(*(f"{prefix}.conv.{image}.{number + 1}.{kind}" for kind in ("weight", "bias")))]
        if layer == "latent" and self.trunk.lstm:
            return [_Consumer(f"{prefix}.lstm.input.weight", f"{prefix}.lstm.bias")]
        parts = PARTS if self.trunk.shared else PARTS[copy : copy + 1]
        recurrent = [_Consumer(f"{prefix}.lstm.hidden.weight", f"{prefix}.lstm.bias")] if layer == "lstm" else []
        return recurrent + [_Consumer(weight_name(part, 0), bias_name(part, 0)) for part in parts]

    def renumber(self, image: int, numbers: Mapping[int, int]) -> None:
        names = {
            f"{prefix}.conv.{image}.{old}.{kind}": f"{prefix}.conv.{image}.{new}.{kind}"
            for prefix in self.trunk.prefixes
            for old, new in numbers.items()
            for kind in ("weight", "bias")
        }
        self.rename(names)

    def network(self, **changes: Any) -> Network:
        """Return the edited network. `changes` are the fields of its spec that differ."""
        spec = replace(self.spec, **changes)
        sets = {
            key: {name: np.asarray(tensors[name], order="C") for name in spec.shapes()}
            for key, tensors in self.sets.items()
        }
        return Network.from_tensor_sets(spec, sets)


def units_of(trunk: TrunkSpec, layer: str) -> int:
    """Return the width of a trunk layer, which is named `conv.<image>.<number>`, `latent` or `lstm`."""
    return conv_at(trunk, layer).channels if layer.startswith("conv") else getattr(trunk, layer)


def conv_at(trunk: TrunkSpec, layer: str) -> Conv:
    image, number = map(int, layer.split(".")[1:])
    return trunk.convs[image][number]


def widen_trunk(network: Network, layer: str, count: int, rng: np.random.Generator) -> Network:
    """Add units with random incoming weights and outgoing weights of zero, which changes no output."""
    editor = TensorEditor(network)
    units = units_of(editor.trunk, layer)
    for copy in range(len(editor.trunk.prefixes)):
        for consumer in editor.consumers(copy, layer):
            editor.select(consumer.weight, editor.weights[consumer.bias].ndim, units, np.arange(units), count)
        for name, axis in editor.producers(copy, layer):
            editor.select(name, axis, units, np.arange(units), count)
            new = np.moveaxis(editor.weights[name], axis, 0)[units:]
            new[...] = np.moveaxis(initial_tensor(name, editor.weights[name].shape, rng), axis, 0)[units:]
    return editor.network(trunk=_with_units(editor.trunk, layer, units + count))


def narrow_trunk(network: Network, layer: str, count: int, activations: Activations) -> Network:
    """Drop the units whose variation matters least to the layers that they feed."""
    editor = TensorEditor(network)
    units = units_of(editor.trunk, layer)
    for copy in range(len(editor.trunk.prefixes)):
        samples = activations(copy)[layer].reshape(-1, units)
        consumers = editor.consumers(copy, layer)
        outgoing = [
            np.moveaxis(editor.weights[weight], editor.weights[bias].ndim, 0)[-units:] for weight, bias in consumers
        ]
        outgoing_norms = np.linalg.norm(np.hstack([weight.reshape(units, -1) for weight in outgoing]), axis=1)
        importance = samples.std(axis=0) * outgoing_norms
        kept = np.sort(np.argsort(-importance, kind="stable")[:-count])
        matrix, offset = ridge_fit(samples[:, kept], samples, np.eye(units)[kept], _TRUNK_RIDGE)
        for consumer in consumers:
            weight = editor.redirect(consumer, matrix, offset)
            editor.select(consumer.weight, editor.weights[consumer.bias].ndim, units, kept)
            editor.weights[consumer.weight] = weight
        for name, axis in editor.producers(copy, layer):
            editor.select(name, axis, units, kept)
    return editor.network(trunk=_with_units(editor.trunk, layer, units - count))


def add_conv(network: Network, image: int) -> Network:
    """Append an identity convolution. Its inputs have been through ReLU already, so no output changes."""
    editor = TensorEditor(network)
    convs = editor.trunk.convs[image]
    channels = convs[-1].channels
    identity = np.pad(np.eye(channels, dtype=np.float32)[..., None, None], ((0, 0), (0, 0), (1, 1), (1, 1)))
    for prefix in editor.trunk.prefixes:
        editor.put(f"{prefix}.conv.{image}.{len(convs)}.weight", identity)
        editor.put(f"{prefix}.conv.{image}.{len(convs)}.bias", np.zeros(channels, np.float32))
    return editor.network(trunk=_with_convs(editor.trunk, image, (*convs, Conv(channels, 3, 1, 1))))


def can_remove(convs: tuple[Conv, ...], number: int) -> bool:
    return number > 0 and convs[number].stride == 1 and convs[number].kernel == 2 * convs[number].padding + 1


def remove_conv(network: Network, layer: str, activations: Activations) -> Network:
    """Remove a convolution that keeps the size of its maps. The next layer's weight gets fresh optimizer state."""
    editor = TensorEditor(network)
    image, number = map(int, layer.split(".")[1:])
    convs = editor.trunk.convs[image]
    for copy in range(len(editor.trunk.prefixes)):
        by_layer = activations(copy)
        before, after = (
            maps.reshape(-1, maps.shape[-1]) for maps in (by_layer[f"conv.{image}.{number - 1}"], by_layer[layer])
        )
        # The fit is regularized toward what the layer does to a spatially constant map.
        prior = editor.weights[f"{editor.trunk.prefixes[copy]}.{layer}.weight"].sum(axis=(2, 3)).T
        (consumer,) = editor.consumers(copy, layer)
        editor.put(consumer.weight, editor.redirect(consumer, *ridge_fit(before, after, prior, _TRUNK_RIDGE)))
    editor.renumber(image, {later: later - 1 for later in range(number + 1, len(convs))})
    return editor.network(trunk=_with_convs(editor.trunk, image, (*convs[:number], *convs[number + 1 :])))


def grow_kernel(network: Network, layer: str) -> Network:
    """Surround the kernel with a ring of zeros and add one to the padding, which changes no output."""
    editor = TensorEditor(network)
    for prefix in editor.trunk.prefixes:
        editor.change(f"{prefix}.{layer}.weight", lambda tensor: np.pad(tensor, ((0, 0), (0, 0), (1, 1), (1, 1))))
    conv = conv_at(editor.trunk, layer)
    return editor.network(trunk=_with_conv(editor.trunk, layer, kernel=conv.kernel + 2, padding=conv.padding + 1))


def can_shrink_kernel(conv: Conv) -> bool:
    return conv.padding > 0 and conv.kernel > 2


def shrink_kernel(network: Network, layer: str) -> Network:
    """Add the kernel's outer ring to its inner neighbours. This is exact where the input is spatially constant."""
    editor = TensorEditor(network)
    for prefix in editor.trunk.prefixes:
        weight = editor.weights[f"{prefix}.{layer}.weight"] = editor.weights[f"{prefix}.{layer}.weight"].copy()
        for view in (weight, weight.mT):
            view[:, :, 1] += view[:, :, 0]
            view[:, :, -2] += view[:, :, -1]
        editor.change(f"{prefix}.{layer}.weight", lambda tensor: tensor[:, :, 1:-1, 1:-1])
    conv = conv_at(editor.trunk, layer)
    return editor.network(trunk=_with_conv(editor.trunk, layer, kernel=conv.kernel - 2, padding=conv.padding - 1))


def widen_mlp(network: Network, part: Part, hidden: int, count: int, rng: np.random.Generator) -> Network:
    """Add units with outgoing weights of zero, which changes no output."""
    editor = TensorEditor(network)
    units = network.spec.hidden(part)[hidden]
    _select_units(editor, part, hidden, np.arange(units), count)
    return _with_layers(
        editor, part, _evolvable().add_units(network.layers(part), hidden, count, int(rng.integers(2**31)))
    )


def narrow_mlp(network: Network, part: Part, hidden: int, count: int, features: Floats) -> Network:
    """Drop the units whose variation matters least to the next layer."""
    editor = TensorEditor(network)
    layers = network.layers(part)
    activations = layer_outputs(network.spec, network.weights, part, features)[hidden]
    (weight, bias), (next_weight, next_bias) = layers[hidden : hidden + 2]
    order = np.argsort(-activations.std(axis=0) * np.linalg.norm(next_weight, axis=0), kind="stable")
    # AgileRL removes the last units of a layer, so the least useful are moved there first.
    layers[hidden : hidden + 2] = (weight[order], bias[order]), (next_weight[:, order], next_bias)
    layers = _evolvable().remove_units(layers, hidden, count)
    kept = order[:-count]
    targets = activations @ next_weight.T + next_bias
    layers[hidden + 1] = _refitted(layers[hidden + 1][0], activations[:, kept], targets)
    _select_units(editor, part, hidden, kept)
    return _with_layers(editor, part, layers)


def deepen_mlp(network: Network, part: Part, features: Floats) -> Network:
    """Add a hidden layer before the outputs. This is exact for ReLU, and close for tanh."""
    editor = TensorEditor(network)
    activation = ACTIVATIONS[network.spec.activation]
    layers = _evolvable().add_layer(network.layers(part))
    if not activation.is_idempotent:
        *_, hidden, outputs = layer_outputs(network.spec, network.weights, part, features)
        layers[-2] = (layers[-2][0] * _IDENTITY_GAIN, layers[-2][1])
        layers[-1] = _refitted(layers[-1][0] / _IDENTITY_GAIN, activation.numpy(_IDENTITY_GAIN * hidden), outputs)
    new = len(layers) - 2
    editor.rename({name(part, new): name(part, new + 1) for name in (weight_name, bias_name)})
    return _with_layers(editor, part, layers, fresh=new)


def shallow_mlp(network: Network, part: Part, features: Floats) -> Network:
    """Remove the last hidden layer. The outputs become the best linear fit from the layer before it."""
    layers = _evolvable().remove_layer(network.layers(part))
    *_, activations, _, outputs = layer_outputs(network.spec, network.weights, part, features)
    layers[-1] = _refitted(np.zeros_like(layers[-1][0]), activations, outputs)
    return _with_layers(TensorEditor(network), part, layers, fresh=len(layers) - 1)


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


def _select_units(editor: TensorEditor, part: Part, hidden: int, kept: NDArray[np.int64], added: int = 0) -> None:
    units = editor.spec.hidden(part)[hidden]
    axes = {weight_name(part, hidden): 0, bias_name(part, hidden): 0, weight_name(part, hidden + 1): 1}
    for name, axis in axes.items():
        editor.select(name, axis, units, kept, added)


def _refitted(weight: Floats, inputs: Floats, targets: Floats) -> Layer:
    """Return the layer that maps `inputs` to `targets`, by ridge regression that pulls toward `weight`."""
    matrix, offset = ridge_fit(inputs, targets, weight.T, _MLP_RIDGE)
    return np.ascontiguousarray(matrix.T, np.float32), offset.astype(np.float32)


def _with_layers(editor: TensorEditor, part: Part, layers: Sequence[Layer], fresh: int | None = None) -> Network:
    """Give an MLP new weights. Every layer but `fresh` keeps the optimizer state that the editor holds for it."""
    for number, (weight, bias) in enumerate(layers):
        store = editor.put if number == fresh else editor.weights.__setitem__
        store(weight_name(part, number), weight)
        store(bias_name(part, number), bias)
    return editor.network(**{part: tuple(len(bias) for _, bias in layers[:-1])})


def _evolvable() -> ModuleType:
    """PyTorch and AgileRL take seconds to import, and many a run never changes a shape."""
    with off_the_clock():
        from evopuffer.networks import evolvable
    return evolvable
