"""Unlike MLPs as one batched MLP, padded to the widest and deepest of them.

Padding needs no mask: a padded unit has zero weights on both sides and tanh(0) = relu(0) = 0, so it gives
nothing and gets no gradient. A member that lacks a hidden layer passes its activations by it.
Activations are [P, units, B]: with samples innermost, the thin first and last products are several times faster.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.engines.stacked.distribution import Distribution
from evopuffer.engines.stacked.trunk import StackInputs, Trunk
from evopuffer.policy.encoder import Encoder
from evopuffer.policy.network import PARTS, NetworkSpec, Part, bias_name, weight_name


class Stack:
    """The layout of a population in [P, size] arrays, and the forward pass over it."""

    def __init__(self, specs: Sequence[NetworkSpec], device: torch.device, encoder: Encoder | None) -> None:
        self.specs = specs
        first = specs[0]
        self.distribution = Distribution(first.head, device)
        self._padded = padded_spec(specs)
        trunk = self._padded.trunk
        self._trunk = trunk and Trunk(trunk, encoder, device)
        self._trunk_names = trunk.shapes(first.inputs) if trunk else {}
        self._shapes = self._padded.shapes()
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self._is_tanh = _condition([spec.activation == "tanh" for spec in specs], device)
        self._has_layer = {
            (part, layer): _condition([layer < len(spec.hidden(part)) for spec in specs], device)
            for part in PARTS
            for layer in range(len(self._padded.hidden(part)))
        }

    def pack(self, members: Sequence[Mapping[str, NDArray[Any]]]) -> NDArray[Any]:
        flat = np.zeros((len(members), sum(self._sizes)), next(iter(members[0].values())).dtype)
        for row, spec, tensors in zip(flat, self.specs, members, strict=True):
            for name, place in self._places(spec, row).items():
                place[...] = tensors[name]
        return flat

    def unpack(self, flat: NDArray[Any]) -> list[dict[str, NDArray[Any]]]:
        return [
            {name: place.copy() for name, place in self._places(spec, row).items()}
            for row, spec in zip(flat, self.specs, strict=True)
        ]

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Named [P, ...] views of `flat`. Outside the trunk, a vector becomes a column."""
        pieces = flat.split(self._sizes, dim=1)
        return {
            name: piece.view(len(flat), *(shape if name in self._trunk_names else (shape[0], -1)))
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def trunk_outputs(self, tensors: Mapping[str, Tensor], inputs: StackInputs) -> tuple[list[Tensor], Tensor | None]:
        """What the actor's and the critic's MLP read, and the next memory."""
        size = self._padded.state
        own = inputs._replace(features=inputs.features[:, size:]) if size else inputs
        outputs, memory = self._trunk.forward(tensors, own) if self._trunk else ([own.features], None)
        return [outputs[0], torch.cat([inputs.features[:, :size], outputs[-1]], 1) if size else outputs[-1]], memory

    def forward(self, tensors: Mapping[str, Tensor], part: Part, features: Tensor) -> Tensor:
        depth = len(self._padded.hidden(part))
        for layer in range(depth):
            weight, bias = tensors[weight_name(part, layer)], tensors[bias_name(part, layer)]
            activations = self._activate(torch.bmm(weight, features).add_(bias))
            has_layer = self._has_layer[part, layer]
            if isinstance(has_layer, Tensor):
                # A negative amount crops, and only ever units that the members passing by do not have.
                passed = torch.nn.functional.pad(features, (0, 0, 0, activations.shape[1] - features.shape[1]))
                activations = torch.where(has_layer, activations, passed)
            features = activations
        return torch.baddbmm(tensors[bias_name(part, depth)], tensors[weight_name(part, depth)], features)

    def _activate(self, sums: Tensor) -> Tensor:
        if isinstance(self._is_tanh, Tensor):
            return torch.where(self._is_tanh, sums.tanh(), sums.relu())
        if not self._is_tanh:
            return sums.relu_()
        return (
            _SigmoidTanh.apply(sums)
            if sums.is_cpu and sums.dtype == torch.float32 and sums.numel() > _SMALL
            else sums.tanh_()
        )

    def _places(self, spec: NetworkSpec, row: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Views of where each of a member's own tensors lies in its row."""
        pieces = dict(zip(self._shapes, np.split(row, np.cumsum(self._sizes)[:-1]), strict=True))
        padded_names = {name: name for name in spec.shapes()}
        for part in PARTS:
            slots = [*range(len(spec.hidden(part))), len(self._padded.hidden(part))]
            for layer, slot in enumerate(slots):
                padded_names[weight_name(part, layer)] = weight_name(part, slot)
                padded_names[bias_name(part, layer)] = bias_name(part, slot)
        return {
            name: pieces[padded_names[name]].reshape(self._shapes[padded_names[name]])[_corner(shape)]
            for name, shape in spec.shapes().items()
        }


def padded_spec(specs: Sequence[NetworkSpec]) -> NetworkSpec:
    """The smallest shape that holds them all."""
    first = specs[0]
    actor, critic = (_padded_widths([spec.hidden(part) for spec in specs]) for part in PARTS)
    trunk = first.trunk and replace(first.trunk, lstm=max(spec.trunk.lstm for spec in specs if spec.trunk))
    return replace(first, actor=actor, critic=critic, trunk=trunk)


def _corner(shape: tuple[int, ...]) -> Any:
    """With an ellipsis, so that even a tensor of no axes is a view."""
    return *map(slice, shape), ...


_SMALL = 8192


class _SigmoidTanh(torch.autograd.Function):
    """tanh(x) = 2 * sigmoid(2x) - 1, in place. On a CPU, torch's own tanh costs more than the products."""

    @staticmethod
    def forward(context: Any, sums: Tensor) -> Tensor:
        context.mark_dirty(sums)
        context.save_for_backward(sums.mul_(2).sigmoid_().mul_(2).sub_(1))
        return sums

    @staticmethod
    def backward(context: Any, slopes: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(slopes, *context.saved_tensors)


def _padded_widths(members: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    depth = max(map(len, members))
    return tuple(max(widths[min(layer, len(widths) - 1)] for widths in members) for layer in range(depth))


def _condition(flags: Sequence[bool], device: torch.device) -> bool | Tensor:
    """A plain bool where the members agree, so that the usual case pays for no selection."""
    return flags[0] if len(set(flags)) == 1 else torch.tensor(flags, device=device)[:, None, None]
