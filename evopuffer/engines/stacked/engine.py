"""The stacked engine: one batched forward and backward pass serves all the members of a shape bucket.

MLPs and LSTMs of any shapes can share a bucket, by padding. Convolutions share one only if their shapes match. On a CPU
padding costs as much as real work, so `shape_buckets` may split MLPs into several buckets for an update.
"""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.engines.protocol import STATISTICS, Batch, Update
from evopuffer.engines.stacked.batching import DeviceLink, as_columns
from evopuffer.engines.stacked.extra_loss import ExtraLoss
from evopuffer.engines.stacked.network import Stack, StackInputs, padded_spec
from evopuffer.engines.stacked.ppo import StackedAdam, ppo_update
from evopuffer.envs.spaces.observations import Pixels
from evopuffer.errors import ConfigError
from evopuffer.networks.encoder import Encoder, standard_torch_settings
from evopuffer.networks.member import Network
from evopuffer.networks.spec import LOG_STD, Floats, NetworkSpec, is_critics_own

Bucket = tuple[int, ...]

# The unit of these costs is the time that one weight takes on one sample.
_CALL_COST = 6e6  # the PyTorch calls of one micro-batch
_ADAM_COST = 40  # Adam's step for one weight
_SAMPLE_COST = 2000  # the work on one sample that involves no weights

# Buckets are merged only within slices of this many members, so that planning takes linear time.
_MAX_COMPARED = 16


class ShapeBucket:
    """Members that are padded to one shape, with their weights and optimizer state on the device."""

    def __init__(
        self,
        networks: Sequence[Network],
        link: DeviceLink,
        encoder: Encoder | None,
        bf16: bool,
        extra_loss: ExtraLoss | None,
    ) -> None:
        self.link, self._bf16, self.extra_loss = link, bf16, extra_loss
        self.stack = stack = Stack([network.spec for network in networks], link.device, encoder)
        packed = {
            key: stack.pack([network.tensor_sets[key] for network in networks]) for key in networks[0].tensor_sets
        }
        self.steps = packed.pop("steps")
        self.on_device = dict(zip(packed, link.to_device(*packed.values()), strict=True))
        self.optimizer = StackedAdam(self.on_device, self.steps, link)
        # These leaves share the flat array's memory, so autograd sees layers and Adam sees one tensor.
        views = stack.views(self.on_device["weights"])
        self.tensors = {name: view.detach().requires_grad_() for name, view in views.items()}
        self.is_critic_weight = np.concatenate(
            [np.full(view[0].numel(), is_critics_own(n)) for n, view in views.items()]
        )

    @torch.no_grad()
    def infer(self, inputs: StackInputs) -> Tensor:
        """Return the outputs of `Engine.infer`, transposed to [P, outputs, n]."""
        with self._precision():
            (actor, critic), recurrent_state = self.stack.trunk_outputs(self.tensors, inputs)
            parts = [self.stack.forward(self.tensors, "actor", actor)]
            if LOG_STD in self.tensors:
                parts.append(self.tensors[LOG_STD].expand(-1, -1, actor.shape[2]))
            if not self.stack.specs[0].is_mlp:
                parts.append(self.stack.forward(self.tensors, "critic", critic))
        if recurrent_state is not None and inputs.recurrent_state is not None:
            padding = inputs.recurrent_state.shape[3] - recurrent_state.shape[3]
            parts.append(torch.nn.functional.pad(recurrent_state, (0, 0, 0, padding)).flatten(1, 3))
        return torch.cat([part.float() for part in parts], 1) if len(parts) > 1 else parts[0].float()

    @torch.no_grad()
    def values(self, features: Tensor) -> Tensor:
        with self._precision():
            return self.stack.forward(self.tensors, "critic", features)[:, 0].float()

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

    def forward(self, inputs: StackInputs, is_critic_only: bool) -> tuple[Tensor | None, Tensor]:
        """Return the actors' outputs, unless only the critics train, and the critics' values."""
        with self._precision():
            (actor, critic), _ = self.stack.trunk_outputs(self.tensors, inputs)
            outputs = None if is_critic_only else self.stack.forward(self.tensors, "actor", actor).float()
            return outputs, self.stack.forward(self.tensors, "critic", critic)[:, 0].float()

    def unload(self) -> list[Network]:
        packed = {key: self.link.to_host(tensor) for key, tensor in self.on_device.items()} | {"steps": self.steps}
        unpacked = {key: self.stack.unpack(flat) for key, flat in packed.items()}
        return [
            Network.from_tensor_sets(spec, {key: tensors[p] for key, tensors in unpacked.items()})
            for p, spec in enumerate(self.stack.specs)
        ]

    def _precision(self) -> AbstractContextManager[object]:
        """Autocast only the networks' passes. Losses, weights and Adam stay in float32."""
        return (
            torch.autocast(self.link.device.type, torch.bfloat16, cache_enabled=False) if self._bf16 else nullcontext()
        )


class StackedEngine:
    name = "stacked"

    def __init__(
        self,
        device: str,
        threads: int,
        encoder: Encoder | None = None,
        bf16: bool = False,
        extra_loss: ExtraLoss | None = None,
    ) -> None:
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        gpus = torch.cuda.device_count()
        if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= gpus:
            raise ConfigError(
                f"train.device is '{device}', but PyTorch finds {gpus} CUDA devices; try --train.device cpu"
            )
        self.device, self.link = device, DeviceLink(torch.device(device))
        self.device_bytes = torch.cuda.mem_get_info(device)[0] if device.startswith("cuda") else None
        self._threads, self._encoder, self._bf16, self._extra_loss = threads, encoder, bf16, extra_loss
        self._pool: ThreadPoolExecutor | None = None
        self.is_out_of_time: Callable[[], bool] = lambda: False
        self._callers_threads = torch.get_num_threads()
        torch.set_num_threads(threads)

    @standard_torch_settings()
    def load(self, networks: Sequence[Network]) -> None:
        self._load(networks, [self._bucket_key(network.spec, p) for p, network in enumerate(networks)])

    @standard_torch_settings()
    def infer(self, features: Floats, pixels: Pixels | None = None, recurrent_state: Floats | None = None) -> Floats:
        arrays: list[NDArray[Any]] = (
            [features] if pixels is None or recurrent_state is None else [features, pixels, recurrent_state]
        )
        tensors = self.link.to_device(*(arrays if self._is_in_order else [array[self._order] for array in arrays]))
        sizes = [len(positions) for positions in self._positions]
        by_bucket = list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))

        def infer_bucket(index: int) -> Tensor:
            rows, *trunk = by_bucket[index]
            inputs = StackInputs(rows.mT, trunk[0], trunk[1].movedim(1, -1)) if trunk else StackInputs(rows.mT)
            return self._buckets[index].infer(inputs).mT

        outputs = self.link.to_host(self._for_each_bucket(infer_bucket))
        return outputs if self._is_in_order else outputs[self._inverse_order]

    @standard_torch_settings()
    def values(self, features: Sequence[Floats]) -> list[Floats]:
        (bucket,) = self._buckets
        values = self.link.to_host(bucket.values(*self.link.to_device(as_columns(features))))
        return [row[: len(member_features)] for row, member_features in zip(values, features, strict=True)]

    @standard_torch_settings()
    def update(self, batches: Sequence[Batch | None]) -> list[Update]:
        return self._train(batches, is_critic_only=False)

    @standard_torch_settings()
    def fit_critics(self, batches: Sequence[Batch | None]) -> list[Update]:
        return self._train(batches, is_critic_only=True)

    @standard_torch_settings()
    def unload(self) -> list[Network]:
        networks = [network for bucket in self._buckets for network in bucket.unload()]
        return [networks[index] for index in self._inverse_order]

    def close(self) -> None:
        self._stop_pool()
        torch.set_num_threads(self._callers_threads)

    def _load(self, networks: Sequence[Network], keys: Sequence[Hashable]) -> None:
        """Load the networks so that those with the same key share a bucket."""
        by_key: dict[Hashable, list[int]] = {}
        for p, key in enumerate(keys):
            by_key.setdefault(key, []).append(p)
        self._positions, self._buckets = list(by_key.values()), []
        for positions in self._positions:
            own = [networks[p] for p in positions]
            self._buckets.append(ShapeBucket(own, self.link, self._encoder, self._bf16, self._extra_loss))
        # `_order` sorts members by bucket, and `_inverse_order` undoes that.
        self._order = np.concatenate(self._positions)
        self._inverse_order = np.argsort(self._order)
        self._is_in_order = bool((np.diff(self._order) > 0).all())
        self._divide_threads()

    def _train(self, batches: Sequence[Batch | None], is_critic_only: bool) -> list[Update]:
        specs = self._buckets[0].stack.specs
        # Call overhead in the time loop dominates an LSTM's cost, so one bucket is faster however much is padding.
        if self.device != "cpu" or not specs[0].is_mlp or len(buckets := shape_buckets(specs, batches)) == 1:
            return self._update_buckets(batches, is_critic_only)
        networks, order = self.unload(), [p for bucket in buckets for p in bucket]
        updates = [Update(0, False, np.zeros(len(STATISTICS)))] * len(batches)
        self._load([networks[p] for p in order], [bucket for bucket in buckets for _ in bucket])
        trained = self._update_buckets([batches[p] for p in order], is_critic_only)
        for p, update, network in zip(order, trained, self.unload(), strict=True):
            updates[p], networks[p] = update, network
        self.load(networks)
        return updates

    def _update_buckets(self, batches: Sequence[Batch | None], is_critic_only: bool) -> list[Update]:
        by_bucket = [[batches[p] for p in positions] for positions in self._positions]
        costs = [
            bucket.steps.shape[1] * sum(len(batch.order) for batch in work if batch)
            for bucket, work in zip(self._buckets, by_bucket, strict=True)
        ]
        trained = self._for_each_bucket(
            lambda i: self._buckets[i].train(by_bucket[i], is_critic_only, self.is_out_of_time), costs
        )
        outcomes = self.link.to_host(trained)[self._inverse_order].astype(np.float64)
        for bucket, positions in zip(self._buckets, self._positions, strict=True):
            bucket.steps += outcomes[positions, :1].astype(np.int64) * (
                bucket.is_critic_weight if is_critic_only else 1
            )
        return [Update(int(steps), bool(diverged), np.array(totals)) for steps, diverged, *totals in outcomes]

    def _bucket_key(self, spec: NetworkSpec, position: int) -> Hashable:
        if spec.trunk is None:
            return None
        # Convolutions already saturate a CPU core, so they gain more from a thread each than from a batched call.
        if spec.trunk.encoder or (spec.trunk.images and self.device == "cpu"):
            return position
        return replace(spec.trunk, lstm=0), bool(spec.actor), bool(spec.critic)

    def _divide_threads(self) -> None:
        self._stop_pool()
        workers = min(len(self._buckets), self._threads) if self.device == "cpu" else 1
        torch.set_num_threads(self._threads // workers)
        if workers > 1:
            # The pool has to be new, since a thread fixes its PyTorch thread count when it first runs.
            self._pool = ThreadPoolExecutor(workers, thread_name_prefix="evopuffer")

    def _stop_pool(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def _for_each_bucket(self, job: Callable[[int], Tensor], costs: Sequence[int] | None = None) -> Tensor:
        """Run the job for each bucket, and concatenate the results along the member axis."""
        indices = range(len(self._buckets))
        if self._pool is None:
            return torch.cat([job(index) for index in indices]) if len(indices) > 1 else job(0)
        # The most expensive jobs start first, so that the threads finish close together.
        order = sorted(indices, key=lambda i: -costs[i] if costs else i)
        futures = {index: self._pool.submit(job, index) for index in order}
        return torch.cat([futures[index].result() for index in indices])


def shape_buckets(specs: Sequence[NetworkSpec], batches: Sequence[Batch | None]) -> list[Bucket]:
    """Split the members that have a batch into buckets, the most expensive first, or return one bucket of everyone.

    One bucket makes every member as wide and deep as the largest, for as many steps as the busiest. A bucket for each
    member repeats every call. So buckets are merged, the best pair first, while that lowers the predicted cost.
    """
    steps = {p: len(batch.bounds) - 1 for p, batch in enumerate(batches) if batch}
    sizes = {p: len(batch.order) / steps[p] for p, batch in enumerate(batches) if batch}

    @cache
    def cost(bucket: Bucket) -> float:
        weights = padded_spec([specs[p] for p in bucket]).parameter_count
        learning = [p for p in bucket if p in steps]

        def cost_at(size: float) -> float:
            count = max(steps[p] * -(-sizes[p] // size) for p in learning)
            return count * (_CALL_COST + len(bucket) * (weights * _ADAM_COST + (weights + _SAMPLE_COST) * size))

        return min(map(cost_at, {sizes[p] for p in learning}))

    everyone = tuple(range(len(specs)))
    if len({(specs[p], steps[p], sizes[p]) for p in steps}) < 2 and len(steps) in (0, len(specs)):
        return [everyone]
    by_cost, buckets = sorted(steps, key=lambda p: cost((p,))), []
    for first in range(0, len(by_cost), _MAX_COMPARED):
        merged: list[Bucket] = [(p,) for p in by_cost[first : first + _MAX_COMPARED]]
        while savings := {(a, b): cost(a) + cost(b) - cost(a + b) for a, b in combinations(merged, 2)}:
            a, b = max(savings, key=savings.__getitem__)
            if savings[a, b] <= 0:
                break
            merged = [*(bucket for bucket in merged if bucket not in (a, b)), a + b]
        buckets += merged
    return [everyone] if cost(everyone) <= sum(map(cost, buckets)) else sorted(buckets, key=cost, reverse=True)
