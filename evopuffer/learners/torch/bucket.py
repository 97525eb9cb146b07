"""A shape bucket: members that are padded to one shape, with their weights and optimizer state on the device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.learners.torch.batching import DeviceLink
from evopuffer.learners.torch.extra_loss import ExtraLoss
from evopuffer.learners.torch.graphs import GraphedStep, has_graphs
from evopuffer.learners.torch.network import Stack, StackInputs
from evopuffer.learners.torch.ppo import StackedAdam, ppo_update
from evopuffer.networks.encoder import Encoder
from evopuffer.networks.member import OPTIMIZER_SLOTS, Network
from evopuffer.networks.spec import LOG_STD, is_critics_own
from evopuffer.ppo.objective import STATISTICS, Batch

# Acting has a few sizes of batch. Any further sizes come from callers whose batches vary, and would not be replayed.
_MOST_GRAPHS = 4


class Forward(NamedTuple):
    """The results of a forward pass. Those that were not asked for, or that the network lacks, are None."""

    outputs: Tensor | None
    values: Tensor | None
    recurrent_state: Tensor | None


class ShapeBucket:
    def __init__(
        self,
        networks: Sequence[Network],
        link: DeviceLink,
        encoder: Encoder | None,
        bf16: bool,
        extra_loss: ExtraLoss | None,
    ) -> None:
        self.link, self._bf16, self.extra_loss = link, bf16, extra_loss
        self.stack = Stack([network.spec for network in networks], link.device, encoder)
        self.on_device = self._to_device(networks)
        self.optimizer = StackedAdam(self.on_device)
        # These leaves share the flat array's memory, so autograd sees layers and Adam sees one tensor.
        views = self.stack.views(self.on_device["weights"])
        self.tensors = {name: view.detach().requires_grad_() for name, view in views.items()}
        self._is_critic_weight = np.concatenate(
            [np.full(view[0].numel(), is_critics_own(name)) for name, view in views.items()]
        )
        (self.is_critic_weight_on_device,) = link.to_device(self._is_critic_weight)
        self._graphs: dict[torch.Size, tuple[list[Tensor], GraphedStep, Tensor]] = {}

    def reload(self, networks: Sequence[Network]) -> None:
        """Take other networks of the same shapes. The tensors keep their memory, so captured graphs stay valid."""
        for key, tensor in self._to_device(networks).items():
            self.on_device[key].copy_(tensor)

    def forward(self, inputs: StackInputs, runs_actor: bool = True, runs_critic: bool = True) -> Forward:
        """The next recurrent state is padded to the size of the given one."""
        with self._precision():
            (actor, critic), state = self.stack.trunk_outputs(self.tensors, inputs)
            outputs = self.stack.forward(self.tensors, "actor", actor).float() if runs_actor else None
            values = self.stack.forward(self.tensors, "critic", critic)[:, 0].float() if runs_critic else None
        if state is not None and inputs.recurrent_state is not None:
            padding = inputs.recurrent_state.shape[3] - state.shape[3]
            state = torch.nn.functional.pad(state, (0, 0, 0, padding)).float()
        return Forward(outputs, values, state)

    def infer(self, given: Sequence[Tensor]) -> Tensor:
        """Map the arguments of `Engine.infer` to its result. On a GPU, the next call overwrites that."""
        shape = given[0].shape
        if shape not in self._graphs:
            if not has_graphs(self.link.device) or len(self._graphs) == _MOST_GRAPHS:
                return self._infer(*given)
            inputs, result = [tensor.clone() for tensor in given], self._infer(*given)

            def step() -> None:
                result.copy_(self._infer(*inputs))

            self._graphs[shape] = inputs, GraphedStep("acting", step, [result]), result
        inputs, replay, result = self._graphs[shape]
        for target, source in zip(inputs, given, strict=True):
            target.copy_(source)
        replay()
        return result

    def train(
        self, batches: Sequence[Batch | None], is_critic_only: bool, is_out_of_time: Callable[[], bool]
    ) -> Tensor:
        """Return a row for each member: its gradient steps, whether it diverged, and the sums of its STATISTICS."""
        # A micro-batch is cut into sequences of one length, so members with different lengths take turns.
        lengths = [batch.trunk_inputs.sequence_length if batch and batch.trunk_inputs else 0 for batch in batches]
        result = self.on_device["weights"].new_zeros((len(batches), len(STATISTICS) + 2))
        for turn_length in {length for batch, length in zip(batches, lengths, strict=True) if batch}:
            turn = [batch if length == turn_length else None for batch, length in zip(batches, lengths, strict=True)]
            result += ppo_update(self, turn, is_critic_only, is_out_of_time)
        return result

    def count_steps(self, steps: NDArray[Any], is_critic_only: bool) -> None:
        """Add each member's gradient steps to Adam's counts, which only the host keeps."""
        self.steps += steps[:, None].astype(np.int64) * (self._is_critic_weight if is_critic_only else 1)

    def unload(self) -> list[Network]:
        keys = [key for key in ("weights", *OPTIMIZER_SLOTS) if key != "steps"]
        packed = {key: self.link.to_host(self.on_device[key]) for key in keys} | {"steps": self.steps}
        unpacked = {key: self.stack.unpack(flat) for key, flat in packed.items()}
        return [
            Network.from_tensor_sets(spec, {key: tensors[p] for key, tensors in unpacked.items()})
            for p, spec in enumerate(self.stack.specs)
        ]

    def _to_device(self, networks: Sequence[Network]) -> dict[str, Tensor]:
        packed = {
            key: self.stack.pack([network.tensor_sets[key] for network in networks]) for key in networks[0].tensor_sets
        }
        self.steps = packed.pop("steps")
        packed |= StackedAdam.corrections(self.steps)
        return dict(zip(packed, self.link.to_device(*packed.values()), strict=True))

    @torch.no_grad()
    def _infer(self, rows: Tensor, pixels: Tensor | None = None, state: Tensor | None = None) -> Tensor:
        inputs = StackInputs(rows.mT, pixels, None if state is None else state.movedim(1, -1))
        outputs, values, next_state = self.forward(inputs, runs_critic=not self.stack.specs[0].is_mlp)
        assert outputs is not None
        parts = [outputs]
        parts += [self.tensors[LOG_STD].expand(-1, -1, outputs.shape[2])] if LOG_STD in self.tensors else []
        parts += [] if values is None else [values[:, None]]
        parts += [] if next_state is None else [next_state.flatten(1, 3)]
        return (torch.cat(parts, 1) if len(parts) > 1 else outputs).mT

    def _precision(self) -> AbstractContextManager[object]:
        """Autocast only the networks' passes. Losses, weights and Adam stay in float32."""
        return (
            torch.autocast(self.link.device.type, torch.bfloat16, cache_enabled=False) if self._bf16 else nullcontext()
        )
