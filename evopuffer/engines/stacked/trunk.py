"""The trunks of a stack's members in one pass. Their convolutions have one shape; their LSTMs are padded.

A padded LSTM unit has no weights and no bias, so its cell and its output stay 0, and it gets no gradient.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from evopuffer.policy.encoder import Encoder
from evopuffer.policy.trunk import LSTM_GATES, TrunkSpec


class StackInputs(NamedTuple):
    features: Tensor
    """[P, inputs, B]"""
    pixels: Tensor | None = None
    """[P, B, bytes]"""
    memory: Tensor | None = None
    """[P, trunks, 2, units, B]: the state before each sample, as it was when acting."""
    restarts: Tensor | None = None
    """[P, B]: the samples that take that state, and not the one that the sample before them left."""
    sequence: int = 1
    """Samples come in runs of this many steps. The first of a run always takes the stored state."""


class Trunk:
    def __init__(self, spec: TrunkSpec, encoder: Encoder | None, device: torch.device) -> None:
        self._spec, self._encoder = spec, encoder
        self._module = encoder.module().to(device) if encoder else None

    def forward(self, tensors: Mapping[str, Tensor], inputs: StackInputs) -> tuple[list[Tensor], Tensor | None]:
        """Each copy's outputs as [P, units, B], and the memory after each run as [P, trunks, 2, units, runs]."""
        images, members = self._images(inputs.pixels), len(inputs.features)
        copies = [
            {name.removeprefix(f"{owner}."): each for name, each in tensors.items() if name.startswith(owner)}
            for owner in self._spec.owners
        ]
        encoded = [self._encode(own, inputs.features, images) for own in copies]
        if not self._spec.lstm or inputs.memory is None:
            return encoded, None
        # An LSTM's time goes to the calls in its loop, so the copies go through it together, as if they were members.
        weights = [
            torch.cat([own[f"lstm.{name}"] for own in copies]) for name in ("input.weight", "hidden.weight", "bias")
        ]
        stored = inputs.memory[:, :, :, : self._spec.lstm].transpose(0, 1).flatten(0, 1)
        restarts = None if inputs.restarts is None else inputs.restarts.repeat(len(copies), 1)
        outputs, memory = _lstm(weights, torch.cat(encoded), stored, restarts, inputs.sequence)
        return list(outputs.split(members)), memory.unflatten(0, (len(copies), members)).transpose(0, 1)

    def _images(self, pixels: Tensor | None) -> list[Tensor]:
        """Each as [B, P * channels, height, width], unscaled. With channels last in memory, a CPU is far faster."""
        if pixels is None or not self._spec.images:
            return []
        images, (members, count) = [], pixels.shape[:2]
        for image, part in zip(
            self._spec.images, pixels.split([each.nbytes for each in self._spec.images], 2), strict=True
        ):
            # Cloned where a wider dtype needs its bytes aligned.
            part = part if image.dtype == "uint8" else part.clone(memory_format=torch.contiguous_format)
            values = part.view(getattr(torch, image.dtype)).unflatten(2, image.shape)
            laid_out = pixels.new_empty(
                (count, image.height, image.width, members, image.channels), dtype=torch.float32
            )
            # A CPU moves one channel at a time faster than all at once.
            step = 1 if pixels.is_cpu else image.channels
            for target, source in zip(
                laid_out.split(step, 4), values.permute(1, 3, 4, 0, 2).split(step, 4), strict=True
            ):
                target.copy_(source)
            images.append(laid_out.flatten(3).permute(0, 3, 1, 2))
        return images

    def _encode(self, own: Mapping[str, Tensor], features: Tensor, images: list[Tensor]) -> Tensor:
        spec, members = self._spec, len(features)
        if self._encoder and self._module is not None:
            parameters = {name: own[f"encoder.{name}"][0] for name, _ in self._encoder.spec.shapes}
            scaled = [(maps * image.scale).contiguous() for maps, image in zip(images, spec.images, strict=True)]
            return self._encoder.run(self._module, parameters, features[0].T.contiguous(), scaled).T[None]
        if not spec.latent:
            return features
        sums = own["latent.bias"][..., None]
        if not spec.convs:
            return torch.baddbmm(sums, own["latent.weight"], features).relu_()
        for image, (maps, convs) in enumerate(zip(images, spec.convs, strict=True)):
            for layer, conv in enumerate(convs):
                weight, bias = (own[f"conv.{image}.{layer}.{kind}"].flatten(0, 1) for kind in ("weight", "bias"))
                # Scaling the weights spares a pass over the pixels.
                weight = weight if layer else weight * spec.images[image].scale
                maps = functional.conv2d(maps, weight, bias, conv.stride, conv.padding, groups=members).relu_()
            flat = maps.reshape(len(maps), members, -1).transpose(0, 1)
            weight = own[f"latent.{image}.weight"].flatten(2)
            # The first order gives the gradient in the weight's layout, and the second is faster for a few samples.
            sums = sums + (torch.bmm(weight, flat.mT) if torch.is_grad_enabled() else torch.bmm(flat, weight.mT).mT)
        return torch.cat([features, sums.relu()], 1)


def _lstm(
    weights: list[Tensor], encoded: Tensor, stored: Tensor, restarts: Tensor | None, sequence: int
) -> tuple[Tensor, Tensor]:
    """Hochreiter and Schmidhuber (1997), with a forget gate, over all runs at once."""

    def steps(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unflatten(-1, (-1, sequence)).movedim(-1, 0).contiguous().unbind()

    weight, recurrent, bias = (each.flatten(1, 2) for each in weights)
    arriving = steps(torch.baddbmm(bias[..., None], weight, encoded))
    hiddens, cells = steps(stored[:, 0]), steps(stored[:, 1])
    fresh = steps(restarts[:, None] != 0) if restarts is not None else ()
    hidden, cell, outputs = hiddens[0], cells[0], []
    for time in range(sequence):
        if time:
            hidden, cell = torch.where(fresh[time], hiddens[time], hidden), torch.where(fresh[time], cells[time], cell)
        admit, keep, proposal, show = torch.baddbmm(arriving[time], recurrent, hidden).chunk(LSTM_GATES, 1)
        cell = torch.addcmul(keep.sigmoid() * cell, admit.sigmoid(), proposal.tanh())
        hidden = show.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs, -1).flatten(-2), torch.stack([hidden, cell], 1)
