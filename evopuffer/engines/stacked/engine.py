"""The stacked engine: one batched forward and backward pass serves every member."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.engines.protocol import NORM_EPSILON, STATISTICS, Batch, Settings, Update
from evopuffer.engines.stacked.adam import StackedAdam
from evopuffer.engines.stacked.losses import ppo_loss
from evopuffer.engines.stacked.micro_batches import plan_micro_batches
from evopuffer.engines.stacked.stack import Stack
from evopuffer.errors import ConfigError
from evopuffer.policy.network import LOG_STD, Floats, Network

_IDLE = Settings(0, 1, 1, 0, 0, 1, np.inf)
_KL = STATISTICS.index("approx_kl")


class StackedEngine:
    name = "stacked"

    def __init__(self, device: str, threads: int) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        gpus = torch.cuda.device_count()
        if device != "cpu" and int(device.partition(":")[2] or 0) >= gpus:
            raise ConfigError(
                f"train.device is '{device}', but PyTorch finds {gpus} CUDA devices; try --train.device cpu"
            )
        self.device = device
        self._device = torch.device(device)
        self._callers_threads = torch.get_num_threads()
        torch.set_num_threads(threads)

    def load(self, networks: Sequence[Network]) -> None:
        self._stack = stack = Stack([network.spec for network in networks], self._device)
        self._weights = self._tensor(stack.pack([network.weights for network in networks]))
        self._steps = stack.pack([network.steps for network in networks])
        self._adam = StackedAdam(
            self._tensor(stack.pack([network.first_moments for network in networks])),
            self._tensor(stack.pack([network.second_moments for network in networks])),
            self._steps,
        )
        # Leaves that share the flat array's memory: autograd sees layers, and Adam sees one tensor.
        self._tensors = {name: view.detach().requires_grad_() for name, view in stack.views(self._weights).items()}

    @torch.no_grad()
    def infer(self, features: Floats) -> Floats:
        outputs = self._stack.forward(self._tensors, "actor", self._tensor(features).mT)
        if LOG_STD in self._tensors:
            outputs = torch.cat([outputs, self._tensors[LOG_STD].expand(-1, -1, outputs.shape[2])], 1)
        return outputs.mT.contiguous().cpu().numpy()

    @torch.no_grad()
    def values(self, features: Sequence[Floats]) -> list[Floats]:
        values = self._stack.forward(self._tensors, "critic", self._columns(features))[:, 0].cpu().numpy()
        return [row[: len(own)] for row, own in zip(values, features, strict=True)]

    def update(self, batches: Sequence[Batch | None]) -> list[Update]:
        outcomes = np.zeros((len(batches), len(STATISTICS) + 2))
        if any(batches):
            outcomes[:] = self._train(batches).cpu().numpy()
        self._steps += outcomes[:, :1].astype(np.int64)
        return [Update(int(steps), bool(diverged), np.array(totals)) for steps, diverged, *totals in outcomes]

    def unload(self) -> list[Network]:
        flats = [tensor.cpu().numpy() for tensor in (self._weights, self._adam.first, self._adam.second)]
        fields = zip(self._stack.specs, *map(self._stack.unpack, [*flats, self._steps]), strict=True)
        return [Network(*member) for member in fields]

    def close(self) -> None:
        torch.set_num_threads(self._callers_threads)

    def _train(self, batches: Sequence[Batch | None]) -> Tensor:
        """Returns steps, divergence and totals, a row for each member. Nothing in the loop waits for the host."""
        plan = plan_micro_batches(batches)
        samples = self._columns([np.column_stack(batch.samples) if batch else None for batch in batches])
        table = self._tensor(np.array([batch.settings if batch else _IDLE for batch in batches], np.float32))
        settings = dict(zip(Settings._fields, table.split(1, dim=1), strict=True))

        gradient = torch.zeros_like(self._weights)
        means = table.new_zeros((len(batches), len(STATISTICS) - 1))
        totals = table.new_zeros((len(batches), len(STATISTICS)))
        steps = table.new_zeros((len(batches), 1))
        diverged = torch.zeros_like(steps, dtype=torch.bool)
        running = ~diverged
        schedule = self._tensor(plan.indices), self._tensor(plan.shares), self._tensor(plan.completes[..., None])
        for due_on_host, indices, shares, completes in zip(plan.completes, *schedule, strict=True):
            chosen = samples.gather(2, indices[:, None].expand(-1, samples.shape[1], -1))
            with torch.enable_grad():
                loss, statistics = ppo_loss(self._stack, self._tensors, chosen, shares, settings)
                slopes = torch.autograd.grad(loss, list(self._tensors.values()))
            gradient += torch.cat([slope.flatten(1) for slope in slopes], 1)
            means += statistics
            if not due_on_host.any():
                continue

            norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
            due = completes & running
            diverged |= due & ~norm.isfinite()
            stepping = due & ~diverged & ~(means[:, _KL, None] > settings["target_kl"])
            running &= stepping | ~due
            scale = (settings["max_grad_norm"] / (norm + NORM_EPSILON)).clamp_(max=1) * stepping
            clipped = (gradient * scale).nan_to_num_(0, 0, 0)
            self._adam.step(self._weights, clipped, settings["learning_rate"], stepping)

            steps += stepping
            totals += torch.where(stepping, torch.cat([means, norm], 1), 0)
            gradient *= ~completes
            means *= ~completes
        return torch.cat([steps, diverged, totals], 1)

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _columns(self, members: Sequence[Floats | None]) -> Tensor:
        """Each member's rows as columns of one [P, fields, samples] tensor, padded with zeros."""
        longest = max((rows for rows in members if rows is not None), key=len)
        padded = np.zeros((len(members), *longest.shape[::-1]), np.float32)
        for place, rows in zip(padded, members, strict=True):
            if rows is not None:
                place[:, : len(rows)] = rows.T
        return self._tensor(padded)
