"""A stack: members of one shape, with their weights and optimizer state on the device, and their gradient steps."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evopuffer.envs.buffers import round_up_to_multiple
from evopuffer.learners.torch.extra_loss import ExtraLoss, extra_losses
from evopuffer.learners.torch.graphs import Graphed, torch_settings
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.minibatches import minibatches, unpack
from evopuffer.learners.torch.network import StackedNetwork, StackInputs
from evopuffer.learners.torch.ppo import StackedAdam, ppo_loss, value_loss
from evopuffer.networks.encoder import Encoder
from evopuffer.networks.member import OPTIMIZER_SLOTS, Network
from evopuffer.networks.spec import LOG_STD, NetworkSpec, is_critics_own
from evopuffer.ppo.objective import NORM_EPSILON, STATISTICS, Batch, Samples, Settings, Update, samples_at_once

_KL, _VALUE_LOSS = STATISTICS.index("approx_kl"), STATISTICS.index("value_loss")
# These three STATISTICS are means over the chosen samples.
_OF_CHOSEN = slice(STATISTICS.index("entropy"), STATISTICS.index("clip_fraction") + 1)


@dataclass(frozen=True)
class StackOptions:
    link: DeviceLink
    encoder: Encoder | None = None
    bf16: bool = False
    extra_loss: ExtraLoss | None = None
    is_out_of_time: Callable[[], bool] = lambda: False
    """An update ends when this returns true between two minibatches."""


class Forward(NamedTuple):
    """The results of a forward pass. Those that were not asked for, or that the network lacks, are None."""

    outputs: Tensor | None
    values: Tensor | None
    recurrent_state: Tensor | None


class Stack:
    """Its tensors keep their memory for as long as it lives, so that captured graphs stay valid."""

    @torch_settings()
    def __init__(self, spec: NetworkSpec, members: int, options: StackOptions) -> None:
        self.spec, self._options, self.link, device = spec, options, options.link, options.link.device
        self.network = StackedNetwork(spec, device, options.encoder)
        self.samples_at_once = max(samples_at_once(spec, device.type == "cpu") // members, 1)
        names = "weights", "first_moments", "second_moments", "first_correction", "second_correction"
        self._flat = {name: torch.zeros(members, spec.parameter_count, device=device) for name in names}
        self._optimizer = StackedAdam(self._flat)
        # These leaves share the flat array's memory, so autograd sees layers and Adam sees one tensor.
        views = self.network.views(self._flat["weights"])
        self.tensors = {name: view.detach().requires_grad_() for name, view in views.items()}

        def weights_where(condition: Callable[[str], bool]) -> np.ndarray:
            return np.concatenate([np.full(view[0].numel(), condition(name)) for name, view in views.items()])

        self._is_critics = weights_where(is_critics_own)
        self._is_critics_on_device, self._is_in_critics_mlp = self.link.to_device(
            self._is_critics, weights_where(lambda name: name.startswith("critic."))
        )
        self._packed_settings = torch.zeros(members, len(Settings._fields), device=device)
        self._settings = dict(zip(Settings._fields, self._packed_settings.split(1, dim=1), strict=True))
        self._learning_rates = torch.zeros_like(self._flat["weights"])
        self._is_running = torch.zeros(members, 1, dtype=torch.bool, device=device)
        """A member's update ends at a gradient that is not finite, or at a KL above its target."""
        self.infer = Graphed("acting", self._infer, [], self.link)
        self._steps_by_kind: dict[tuple[bool, int], Callable[..., Tensor]] = {}

    @torch_settings()
    def load(self, networks: Sequence[Network]) -> None:
        packed = {key: self.network.pack([one.tensor_sets[key] for one in networks]) for key in networks[0].tensor_sets}
        # Adam's counts of steps stay on the host.
        self._step_counts = packed.pop("steps")
        packed |= StackedAdam.corrections(self._step_counts)
        for key, tensor in zip(packed, self.link.to_device(*packed.values()), strict=True):
            self._flat[key].copy_(tensor)

    @torch_settings()
    def unload(self) -> list[Network]:
        keys = [key for key in ("weights", *OPTIMIZER_SLOTS) if key != "steps"]
        packed = {key: self.link.to_host(self._flat[key]) for key in keys} | {"steps": self._step_counts}
        return [
            Network.from_tensor_sets(self.spec, {key: self.network.unpack(flat[p]) for key, flat in packed.items()})
            for p in range(len(self._step_counts))
        ]

    def forward(self, inputs: StackInputs, runs_actor: bool = True, runs_critic: bool = True) -> Forward:
        """The next recurrent state is padded to the size of the given one."""
        # Only the networks' passes are autocast. Losses, weights and Adam stay in float32.
        autocast = partial(torch.autocast, self.link.device.type, torch.bfloat16, cache_enabled=False)
        with autocast() if self._options.bf16 else nullcontext():
            (actor, critic), state = self.network.trunk_outputs(self.tensors, inputs)
            outputs = self.network.mlp(self.tensors, "actor", actor).float() if runs_actor else None
            values = self.network.mlp(self.tensors, "critic", critic)[:, 0].float() if runs_critic else None
        if state is not None and inputs.recurrent_state is not None:
            padding = inputs.recurrent_state.shape[3] - state.shape[3]
            state = torch.nn.functional.pad(state, (0, 0, 0, padding)).float()
        return Forward(outputs, values, state)

    def log_probs(self, outputs: Tensor, actions: Tensor, masks: Tensor) -> Tensor:
        return self.network.distribution.log_prob_and_entropy(outputs, self.tensors.get(LOG_STD), actions, masks)[0]

    @torch_settings()
    def train(self, batches: Sequence[Batch | None], is_critic_only: bool = False) -> list[Update]:
        """Take a gradient step on each minibatch. A member whose batch is None stays as it is."""
        outcomes = self._flat["weights"].new_zeros((len(batches), 2 + len(STATISTICS)))
        # The samples of a step are cut into sequences of one length, so members with different lengths take turns.
        for length in sorted({batch.sequence_length for batch in batches if batch}):
            turn = [batch if batch and batch.sequence_length == length else None for batch in batches]
            self._begin(turn)
            gradient_step = self._gradient_step(is_critic_only, length)
            for minibatch in minibatches(turn, self.spec, self.link):
                # Reading a tensor would make the host wait for a GPU, so a GPU goes on with every step masked.
                if self._options.is_out_of_time() or (self._is_running.is_cpu and not self._is_running.any()):
                    break
                outcomes += gradient_step(*minibatch)
        rows = self.link.to_host(outcomes).astype(np.float64)
        self._step_counts += rows[:, :1].astype(np.int64) * (self._is_critics if is_critic_only else 1)
        return [Update(int(row[0]), bool(row[1]), row[2:]) for row in rows]

    def _infer(self, features: Tensor, pixels: Tensor | None = None, state: Tensor | None = None) -> Tensor:
        """Map [P, n, ...] inputs to the result of `Learner.infer`."""
        inputs = StackInputs(features.mT, pixels, None if state is None else state.movedim(1, -1))
        outputs, values, next_state = self.forward(inputs, runs_critic=not self.spec.is_mlp)
        assert outputs is not None
        parts = [outputs]
        parts += [self.tensors[LOG_STD].expand(-1, -1, outputs.shape[2])] if LOG_STD in self.tensors else []
        parts += [] if values is None else [values[:, None]]
        parts += [] if next_state is None else [next_state.flatten(1, 3)]
        return (torch.cat(parts, 1) if len(parts) > 1 else outputs).mT

    def _begin(self, batches: Sequence[Batch | None]) -> None:
        # A member without a batch never steps, so any settings will do for it.
        first = next(filter(None, batches))
        self._packed_settings.copy_(
            self.link.tensor(np.array([(own or first).settings for own in batches], np.float32))
        )
        factors = torch.where(self._is_in_critics_mlp, self._settings["critic_lr_scale"], 1)
        torch.mul(factors, self._settings["learning_rate"], out=self._learning_rates)
        self._is_running.fill_(True)

    def _gradient_step(self, is_critic_only: bool, length: int) -> Callable[..., Tensor]:
        step = partial(self._step, is_critic_only, length)
        # A user's loss may read values on the host, or change from call to call.
        if self._options.extra_loss:
            return step
        graphed = Graphed("learning", step, [self._is_running, *self._flat.values()], self.link)
        return self._steps_by_kind.setdefault((is_critic_only, length), graphed)

    def _step(self, is_critic_only: bool, length: int, rows: Tensor, weights: Tensor, pixels: Tensor) -> Tensor:
        """Take one gradient step. Return whether each member stepped, whether it diverged, and its STATISTICS."""
        settings = self._settings
        gradient, means = self._gradient(is_critic_only, length, rows, weights, pixels)
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        is_due = self._is_running & (weights[:, :1] > 0)
        diverges = is_due & ~norm.isfinite()
        stepping = is_due & ~diverges & ~(means[:, _KL, None] > settings["target_kl"])
        self._is_running &= stepping
        scale = (settings["max_grad_norm"] / (norm + NORM_EPSILON)).clamp_(max=1) * stepping
        moving = stepping & self._is_critics_on_device if is_critic_only else stepping
        self._optimizer.step(gradient.mul_(scale).nan_to_num_(0, 0, 0), self._learning_rates, moving)
        return torch.cat([stepping, diverges, torch.where(stepping, torch.cat([means, norm], 1), 0)], 1)

    def _gradient(
        self, is_critic_only: bool, length: int, rows: Tensor, weights: Tensor, pixels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the gradient of a minibatch's loss, and the means of the first five STATISTICS."""
        trained = [leaf for name, leaf in self.tensors.items() if not is_critic_only or is_critics_own(name)]
        at_once = round_up_to_multiple(self.samples_at_once, length)
        sums = []
        for start in range(0, rows.shape[1], at_once):
            part = slice(start, start + at_once)
            inputs, samples = unpack(self.spec, rows[:, part], pixels[:, part] if self.spec.images else pixels, length)
            with torch.enable_grad():
                losses, statistics = self._losses(inputs, samples, is_critic_only)
                (losses * weights[:, part]).sum().backward(inputs=trained)
            sums.append((torch.cat([statistics, samples.chosen[:, None]], 1) * weights[:, None, part]).sum(2))
        means, chosen_fraction = torch.stack(sums).sum(0).split(len(STATISTICS) - 1, 1)
        means[:, _OF_CHOSEN] /= chosen_fraction.clamp(min=torch.finfo(means.dtype).tiny)
        # The actor has no gradient while the critic is fitted, and a user's encoder may have parameters it never uses.
        parts = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in self.tensors.values()]
        for leaf in trained:
            leaf.grad = None
        return torch.cat([part.reshape(len(part), -1) for part in parts], 1), means

    def _losses(self, inputs: StackInputs, samples: Samples, is_critic_only: bool) -> tuple[Tensor, Tensor]:
        """Run the networks, and return `ppo_loss` with the bound loss and any extra term added."""
        outputs, values, _ = self.forward(inputs, runs_actor=not is_critic_only)
        assert values is not None
        if outputs is None:
            losses = value_loss(values, samples, self._settings)
            statistics = losses.new_zeros((len(losses), len(STATISTICS) - 1, losses.shape[1]))
            statistics[:, _VALUE_LOSS] = losses.detach()
            return self._settings["value_coef"] * losses, statistics
        log_std, distribution = self.tensors.get(LOG_STD), self.network.distribution
        log_probs, entropies = distribution.log_prob_and_entropy(outputs, log_std, samples.actions, samples.masks)
        losses, statistics = ppo_loss(log_probs, entropies, values, samples, self._settings)
        if log_std is not None and distribution.head.bounds:
            losses = losses + self._settings["bound_coef"] * samples.chosen * distribution.bound_losses(
                outputs, log_std
            )
        if extra_loss := self._options.extra_loss:
            losses = losses + extra_losses(
                extra_loss, self.network, self.tensors, samples, (outputs, log_probs, values)
            )
        return losses, statistics
