"""Changes to an MLP's shape that keep what it has learned, and its Adam state with it.

`features` are inputs that the MLP has met. Where a change cannot be exact, the
layer after it is refitted to give its old outputs on them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.policy import evolvable
from evopuffer.policy.evolvable import Layer
from evopuffer.policy.forward import layer_outputs
from evopuffer.policy.network import Floats, Network, Part, bias_name, weight_name
from evopuffer.policy.regression import ridge_fit

# A new tanh layer is this times the identity, to stay where tanh is nearly linear. Much less would
# blow up the output weights that undo it, and with them the effect of every Adam step on the new layer.
_TANH_GAIN = 0.5
_RIDGE = 0.1

# Where a tensor's entries come from: an old layer (None if all are new), and its rows and columns.
_Origin = tuple[int | None, Any, Any]
_ALL = slice(None)


def widen(network: Network, part: Part, hidden: int, count: int, rng: np.random.Generator) -> Network:
    """Exact: the new units start with no say in the next layer."""
    layers = evolvable.add_units(network.layers(part), hidden, count, rng)
    return _rebuilt(network, part, layers, [(layer, _ALL, _ALL) for layer in range(len(layers))])


def narrow(network: Network, part: Part, hidden: int, count: int, features: Floats) -> Network:
    """Drop the units whose variation matters least to the next layer."""
    layers = network.layers(part)
    activations = layer_outputs(network.spec, network.weights, part, features)[hidden]
    (weight, bias), (next_weight, next_bias) = layers[hidden : hidden + 2]
    order = np.argsort(-activations.std(axis=0) * np.linalg.norm(next_weight, axis=0), kind="stable")
    layers[hidden : hidden + 2] = (weight[order], bias[order]), (next_weight[:, order], next_bias)

    layers = evolvable.remove_units(layers, hidden, count)
    kept = order[:-count]
    targets = activations @ next_weight.T + next_bias
    layers[hidden + 1] = _refitted(layers[hidden + 1][0], activations[:, kept], targets)
    origins: list[_Origin] = [(layer, _ALL, _ALL) for layer in range(len(layers))]
    origins[hidden : hidden + 2] = (hidden, kept, _ALL), (hidden + 1, _ALL, kept)
    return _rebuilt(network, part, layers, origins)


def deepen(network: Network, part: Part, features: Floats) -> Network:
    """Add a hidden layer before the outputs: exact for ReLU, close for tanh."""
    layers = evolvable.add_layer(network.layers(part))
    if network.spec.activation == "tanh":
        *_, activations, outputs = layer_outputs(network.spec, network.weights, part, features)
        layers[-2] = (layers[-2][0] * _TANH_GAIN, layers[-2][1])
        layers[-1] = _refitted(layers[-1][0] / _TANH_GAIN, np.tanh(_TANH_GAIN * activations), outputs)
    old = len(layers) - 2
    return _rebuilt(network, part, layers, [(layer, _ALL, _ALL) for layer in (*range(old), None, old)])


def shallow(network: Network, part: Part, features: Floats) -> Network:
    """Remove the last hidden layer. The outputs become the best linear fit from the layer before it."""
    layers = evolvable.remove_layer(network.layers(part))
    *_, activations, _, outputs = layer_outputs(network.spec, network.weights, part, features)
    layers[-1] = _refitted(np.zeros_like(layers[-1][0]), activations, outputs)
    return _rebuilt(network, part, layers, [(layer, _ALL, _ALL) for layer in (*range(len(layers) - 1), None)])


def _refitted(weight: Floats, inputs: Floats, targets: Floats) -> Layer:
    """The layer that maps `inputs` to `targets`, by ridge regression that pulls toward `weight`."""
    matrix, offset = ridge_fit(inputs, targets, weight.T, _RIDGE)
    return np.ascontiguousarray(matrix.T, np.float32), offset.astype(np.float32)


def _rebuilt(network: Network, part: Part, layers: Sequence[Layer], origins: Sequence[_Origin]) -> Network:
    """The network with `layers` as one part. `origins` carries Adam's state to the weights that stay."""
    hidden = tuple(len(bias) for _, bias in layers[:-1])
    spec = replace(network.spec, actor=hidden) if part == "actor" else replace(network.spec, critic=hidden)
    shapes = spec.shapes()

    def carried(old: Any) -> dict[str, NDArray[Any]]:
        new = {}
        for layer, (source, rows, columns) in enumerate(origins):
            naming: Callable[[Part, int], str]
            for naming, index in ((weight_name, (rows, columns)), (bias_name, (rows,))):
                tensor = np.zeros(shapes[naming(part, layer)], old[naming(part, 0)].dtype)
                if source is not None:
                    kept = old[naming(part, source)][index]
                    tensor[tuple(map(slice, kept.shape))] = kept
                new[naming(part, layer)] = tensor
        return {name: new[name] if name in new else old[name] for name in shapes}

    weights = dict(network.weights)
    for layer, (weight, bias) in enumerate(layers):
        weights[weight_name(part, layer)], weights[bias_name(part, layer)] = weight, bias
    return Network(
        spec,
        {name: weights[name] for name in shapes},
        carried(network.first_moments),
        carried(network.second_moments),
        carried(network.steps),
    )
