"""Changes the shape of an MLP through AgileRL's EvolvableMLP.

tests/networks/test_surgery.py checks the contract: units are added and removed at the end of a layer, hidden layers are
added and removed just before the output layer, and every other weight stays where it was.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from agilerl.modules import EvolvableMLP
from agilerl.utils.mutation_utils import preserve_added_layer, preserve_added_nodes, weight_layers

from evopuffer.config.values import MAX_DEPTH, MAX_WIDTH
from evopuffer.networks.encoder import standard_torch_settings
from evopuffer.networks.spec import Layer


def add_units(layers: Sequence[Layer], hidden: int, count: int, seed: int) -> list[Layer]:
    """Add units to hidden layer number `hidden`, with random incoming weights and outgoing weights of zero."""

    def change(module: EvolvableMLP) -> None:
        module.add_node(hidden_layer=hidden, numb_new_nodes=count)
        preserve_added_nodes(module, hidden, len(layers[hidden][1]), np.random.default_rng(seed), noise_scale=0.0)

    return _changed(layers, change, seed)


def remove_units(layers: Sequence[Layer], hidden: int, count: int) -> list[Layer]:
    return _changed(layers, lambda module: module.remove_node(hidden_layer=hidden, numb_new_nodes=count))


def add_layer(layers: Sequence[Layer]) -> list[Layer]:
    """Add a last hidden layer whose weight is the identity."""

    def change(module: EvolvableMLP) -> None:
        module.add_layer()
        preserve_added_layer(module)

    return _changed(layers, change)


def remove_layer(layers: Sequence[Layer]) -> list[Layer]:
    """Remove the last hidden layer. The output layer gets the right shape, but the caller has to fit its weights."""
    return _changed(layers, lambda module: module.remove_layer())


@standard_torch_settings()
def _changed(layers: Sequence[Layer], change: Callable[[EvolvableMLP], object], seed: int = 0) -> list[Layer]:
    # AgileRL draws new weights from torch's global generator, which belongs to the user.
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        module = EvolvableMLP(
            num_inputs=layers[0][0].shape[1],
            num_outputs=len(layers[-1][1]),
            hidden_size=[len(bias) for _, bias in layers[:-1]],
            # The caller enforces the limits, since at its own limits AgileRL silently skips or swaps the mutation.
            min_hidden_layers=1,
            max_hidden_layers=MAX_DEPTH,
            min_mlp_nodes=0,
            max_mlp_nodes=MAX_WIDTH,
            layer_norm=False,
            output_vanish=False,
            init_layers=False,
            random_seed=seed,
        )
        for linear, (weight, bias) in zip(weight_layers(module), layers, strict=True):
            linear.weight.copy_(torch.tensor(weight))
            linear.bias.copy_(torch.tensor(bias))
        change(module)
        return [
            (linear.weight.detach().numpy().copy(), linear.bias.detach().numpy().copy())
            for linear in weight_layers(module)
        ]
