"""The forward pass of networks of one shape, as one batched network.

Activations are [P, units, B]: with samples innermost, the thin first and last products are several times faster.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from evopuffer.activations import ACTIVATIONS
from evopuffer.envs.spaces.actions import Head
from evopuffer.networks.encoder import Encoder
from evopuffer.networks.spec import LSTM_GATES, NetworkSpec, Part, TrunkSpec, bias_name, weight_name
from evopuffer.ppo.objective import HALF_LOG_TWO_PI, LOG_FOUR, MASKED_LOGIT

_SIGMOID_TANH_MIN_SIZE = 8192


class StackInputs(NamedTuple):
    features: Tensor
    """[P, inputs, B]"""
    pixels: Tensor | None = None
    """[P, B, bytes]"""
    recurrent_state: Tensor | None = None
    """[P, trunks, 2, units, B]: the recurrent state before each sample."""
    uses_stored: Tensor | None = None
    """[P, B]: true where the LSTM starts from the stored state, and not from the previous sample's."""
    sequence_length: int = 1
    """Samples come in sequences of this many steps. Each sequence starts from its stored state."""


class StackedNetwork:
    """Lays the members' tensors out in [P, size] arrays, and runs the forward pass on them."""

    def __init__(self, spec: NetworkSpec, device: torch.device, encoder: Encoder | None) -> None:
        self.spec, self.distribution = spec, Distribution(spec.head, device)
        self._trunk = spec.trunk and Trunk(spec.trunk, encoder, device)
        self._trunk_names = spec.trunk.shapes(spec.inputs) if spec.trunk else {}
        self._shapes = spec.shapes()
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]

    def pack(self, members: Sequence[Mapping[str, NDArray[Any]]]) -> NDArray[Any]:
        return np.stack([np.concatenate([tensors[name].ravel() for name in self._shapes]) for tensors in members])

    def unpack(self, row: NDArray[Any]) -> dict[str, NDArray[Any]]:
        pieces = np.split(row.copy(), np.cumsum(self._sizes)[:-1])
        return {name: piece.reshape(shape) for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)}

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Return named [P, ...] views of `flat`. Outside the trunk, a vector becomes a column."""
        pieces = flat.split(self._sizes, dim=1)
        return {
            name: piece.view(len(flat), *(shape if name in self._trunk_names else (shape[0], -1)))
            for (name, shape), piece in zip(self._shapes.items(), pieces, strict=True)
        }

    def trunk_outputs(self, tensors: Mapping[str, Tensor], inputs: StackInputs) -> tuple[list[Tensor], Tensor | None]:
        """Return the inputs of the actor's MLP and of the critic's, and the next recurrent state."""
        critic_only = self.spec.critic_only_inputs
        observed = inputs._replace(features=inputs.features[:, critic_only:]) if critic_only else inputs
        outputs, recurrent_state = (
            self._trunk.forward(tensors, observed) if self._trunk else ([observed.features], None)
        )
        actor, critic = outputs[0], outputs[-1]
        if not self.spec.has_actor_mlp:
            actor, critic = actor[:, self.spec.trunk_columns("actor")], critic[:, self.spec.trunk_columns("critic")]
        critic = torch.cat([inputs.features[:, :critic_only], critic], 1) if critic_only else critic
        return [actor, critic], recurrent_state

    def mlp(self, tensors: Mapping[str, Tensor], part: Part, features: Tensor) -> Tensor:
        if part == "actor" and not self.spec.has_actor_mlp:
            return features
        depth = len(self.spec.hidden(part))
        for layer in range(depth):
            weight, bias = tensors[weight_name(part, layer)], tensors[bias_name(part, layer)]
            features = self._activate(torch.bmm(weight, features).add_(bias))
        return torch.baddbmm(tensors[bias_name(part, depth)], tensors[weight_name(part, depth)], features)

    def _activate(self, sums: Tensor) -> Tensor:
        is_large_on_cpu = sums.is_cpu and sums.dtype == torch.float32 and sums.numel() > _SIGMOID_TANH_MIN_SIZE
        if is_large_on_cpu and self.spec.activation == "tanh":
            return _SigmoidTanh.apply(sums)
        return getattr(functional, ACTIVATIONS[self.spec.activation].torch_name)(sums)


class Trunk:
    def __init__(self, spec: TrunkSpec, encoder: Encoder | None, device: torch.device) -> None:
        self._spec, self._encoder = spec, encoder
        self._module = encoder.module().to(device) if encoder else None

    def forward(self, tensors: Mapping[str, Tensor], inputs: StackInputs) -> tuple[list[Tensor], Tensor | None]:
        """Return each trunk copy's outputs, [P, units, B], and the final state, [P, trunks, 2, units, sequences]."""
        images, members = self._images(inputs.pixels), len(inputs.features)
        copies = [
            {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            for prefix in self._spec.prefixes
        ]
        encoded = [self._encode(copy, inputs.features, images) for copy in copies]
        if not self._spec.lstm or inputs.recurrent_state is None:
            return encoded, None
        # Call overhead in the time loop dominates an LSTM's cost, so the copies are batched as if they were members.
        weights = [
            torch.cat([copy[f"lstm.{name}"] for copy in copies]) for name in ("input.weight", "hidden.weight", "bias")
        ]
        stored = inputs.recurrent_state[:, :, :, : self._spec.lstm].transpose(0, 1).flatten(0, 1)
        uses_stored = None if inputs.uses_stored is None else inputs.uses_stored.repeat(len(copies), 1)
        outputs, recurrent_state = _lstm(weights, torch.cat(encoded), stored, uses_stored, inputs.sequence_length)
        return list(outputs.split(members)), recurrent_state.unflatten(0, (len(copies), members)).transpose(0, 1)

    def _images(self, pixels: Tensor | None) -> list[Tensor]:
        """Return unscaled [B, P * channels, height, width] images, stored channels-last for speed on a CPU."""
        if pixels is None or not self._spec.images:
            return []
        images, (members, count) = [], pixels.shape[:2]
        parts = pixels.split([image.nbytes for image in self._spec.images], 2)
        for image, part in zip(self._spec.images, parts, strict=True):
            # A dtype wider than a byte needs aligned memory, which the clone provides.
            part = part if image.dtype == "uint8" else part.clone(memory_format=torch.contiguous_format)
            values = part.view(getattr(torch, image.dtype)).unflatten(2, image.shape)
            shape = (count, image.height, image.width, members, image.channels)
            channels_last = pixels.new_empty(shape, dtype=torch.float32)
            # A CPU moves one channel at a time faster than all at once.
            step = 1 if pixels.is_cpu else image.channels
            targets, sources = channels_last.split(step, 4), values.permute(1, 3, 4, 0, 2).split(step, 4)
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            images.append(channels_last.flatten(3).permute(0, 3, 1, 2))
        return images

    def _encode(self, tensors: Mapping[str, Tensor], features: Tensor, images: list[Tensor]) -> Tensor:
        spec, members = self._spec, len(features)
        if self._encoder and self._module is not None:
            parameters = {name: tensors[f"encoder.{name}"][0] for name, _ in self._encoder.spec.shapes}
            scaled = [(maps * image.scale).contiguous() for maps, image in zip(images, spec.images, strict=True)]
            return self._encoder.run(self._module, parameters, features[0].T.contiguous(), scaled).T[None]
        if not spec.latent:
            return features
        sums = tensors["latent.bias"][..., None]
        if not spec.convs:
            return torch.baddbmm(sums, tensors["latent.weight"], features).relu_()
        for image, (maps, convs) in enumerate(zip(images, spec.convs, strict=True)):
            for layer, conv in enumerate(convs):
                weight, bias = (tensors[f"conv.{image}.{layer}.{kind}"].flatten(0, 1) for kind in ("weight", "bias"))
                # Scaling the first weights, and not the pixels, saves a pass over the pixels.
                weight = weight if layer else weight * spec.images[image].scale
                maps = functional.conv2d(maps, weight, bias, conv.stride, conv.padding, groups=members).relu_()
            flat = maps.reshape(len(maps), members, -1).transpose(0, 1)
            weight = tensors[f"latent.{image}.weight"].flatten(2)
            # The first order gives the gradient in the weight's layout, and the second is faster for a few samples.
            sums = sums + (torch.bmm(weight, flat.mT) if torch.is_grad_enabled() else torch.bmm(flat, weight.mT).mT)
        return torch.cat([features, sums.relu()], 1)


class Distribution:
    """The action distribution of a Head, for tensors of shape [P, ..., B]."""

    def __init__(self, head: Head, device: torch.device) -> None:
        self.head = head
        # The categoricals are padded to [parts, widest], so that one softmax serves any number of them.
        indices = head.starts[:-1, None] + np.arange(max(head.choices, default=0))
        is_padding = indices >= head.starts[1:, None]
        self._indices = torch.tensor(np.where(is_padding, 0, indices), device=device) if is_padding.any() else None
        self._is_padding = torch.tensor(is_padding[..., None], device=device)
        self._squashed = torch.tensor(head.squashed, device=device)
        self._low, self._high = torch.tensor(head.limits[..., None], device=device)

    def log_prob_and_entropy(
        self, outputs: Tensor, log_std: Tensor | None, actions: Tensor, masks: Tensor
    ) -> tuple[Tensor, Tensor]:
        head, parts = self.head, len(self.head.choices)
        if log_std is None:
            return self._categorical(outputs, actions, masks)
        gaussian = self._gaussian(outputs[:, head.logits :], log_std, actions[:, parts:])
        if not parts:
            return gaussian
        categorical = self._categorical(outputs[:, : head.logits], actions[:, :parts], masks)
        return categorical[0] + gaussian[0], categorical[1] + gaussian[1]

    def bound_losses(self, outputs: Tensor, log_std: Tensor) -> Tensor:
        means, std = outputs[:, self.head.logits :], log_std.detach().exp()
        return ((torch.maximum(means - self._high, self._low - means) - std).relu() / std).sum(1)

    def sample(self, outputs: Tensor, log_std: Tensor | None, masks: Tensor, noise: Tensor) -> Tensor:
        """Return raw actions. `noise` is Gumbel for each logit, and standard normal for each mean."""
        logits, parts = self.head.logits, []
        if logits:
            # A diverged member's actions still have to be legal. Its NaN is found by its next update.
            perturbed = (outputs[:, :logits] + noise[:, :logits]).nan_to_num_().clamp_(min=MASKED_LOGIT / 2)
            parts.append(self._by_categorical(perturbed, masks).max(2).indices.float())
        if log_std is not None:
            parts.append(torch.addcmul(outputs[:, logits:], noise[:, logits:], log_std.exp()).nan_to_num_(0, 0, 0))
        return torch.cat(parts, 1)

    def _by_categorical(self, logits: Tensor, masks: Tensor) -> Tensor:
        """Return the logits as [P, categoricals, widest, B], with MASKED_LOGIT for masked actions and padding."""
        if masks.shape[1]:
            logits = logits.masked_fill(masks == 0, MASKED_LOGIT)
        if self._indices is None:
            return logits.unflatten(1, self._is_padding.shape[:2])
        return logits[:, self._indices].masked_fill(self._is_padding, MASKED_LOGIT)

    def _categorical(self, logits: Tensor, actions: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self._by_categorical(logits, masks).log_softmax(2)
        chosen = log_probs.gather(2, actions.long()[:, :, None])
        return chosen.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def _gaussian(self, means: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        normalizer = (log_std + HALF_LOG_TWO_PI).sum(1)
        z = (actions - means) * (-log_std).exp()
        log_probs = -0.5 * z.square().sum(1) - normalizer
        entropies = (normalizer + 0.5 * means.shape[1]).expand_as(log_probs)
        if self.head.squashed:
            log_probs = log_probs - _log_tanh_derivative(actions[:, self._squashed])
            entropies = entropies + _log_tanh_derivative((means + log_std.exp() * z.detach())[:, self._squashed])
        return log_probs, entropies


def _lstm(
    weights: list[Tensor], encoded: Tensor, stored: Tensor, uses_stored: Tensor | None, sequence_length: int
) -> tuple[Tensor, Tensor]:
    """Run an LSTM (Hochreiter and Schmidhuber, 1997) with a forget gate over all sequences at once."""

    def steps(tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.unflatten(-1, (-1, sequence_length)).movedim(-1, 0).contiguous().unbind()

    weight, recurrent, bias = (tensor.flatten(1, 2) for tensor in weights)
    projected = steps(torch.baddbmm(bias[..., None], weight, encoded))
    hiddens, cells = steps(stored[:, 0]), steps(stored[:, 1])
    resets = steps(uses_stored[:, None] != 0) if uses_stored is not None else ()
    hidden, cell, outputs = hiddens[0], cells[0], []
    for time in range(sequence_length):
        if time:
            hidden = torch.where(resets[time], hiddens[time], hidden)
            cell = torch.where(resets[time], cells[time], cell)
        gates = torch.baddbmm(projected[time], recurrent, hidden)
        input_gate, forget_gate, candidate, output_gate = gates.chunk(LSTM_GATES, 1)
        cell = torch.addcmul(forget_gate.sigmoid() * cell, input_gate.sigmoid(), candidate.tanh())
        hidden = output_gate.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs, -1).flatten(-2), torch.stack([hidden, cell], 1)


class _SigmoidTanh(torch.autograd.Function):
    """This computes tanh(x) = 2 * sigmoid(2x) - 1 in place. On a CPU, torch's tanh costs more than the matmuls."""

    @staticmethod
    def forward(context: Any, sums: Tensor) -> Tensor:
        context.mark_dirty(sums)
        context.save_for_backward(sums.mul_(2).sigmoid_().mul_(2).sub_(1))
        return sums

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(upstream, *context.saved_tensors)


def _log_tanh_derivative(x: Tensor) -> Tensor:
    return (LOG_FOUR - 2 * x - 2 * torch.nn.functional.softplus(-2 * x)).sum(1)
