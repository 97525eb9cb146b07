"""Moves the samples of a shape bucket to its device, and cuts them into micro-batches.

Members' minibatches differ in size, so they are cut into one sequence of micro-batches of a common size. A member
accumulates its gradient until its minibatch is complete, and only then takes a step.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.envs.buffers import round_up_to_multiple
from evopuffer.learners.torch.network import StackInputs
from evopuffer.networks.spec import Floats, NetworkSpec
from evopuffer.ppo.objective import IMAGES_AT_ONCE, Batch

_ALIGNMENT = 16

# A micro-batch's fixed overhead costs as much as this many samples, or images on a CPU, counted over all members.
_OVERHEAD_SAMPLES = 2000
_OVERHEAD_IMAGES = 8


class DeviceLink:
    """All arrays move between the host and the device through this class, in one transfer for each call."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._pinned = device.type == "cuda"

    def to_device(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Start the transfer without waiting for it. On a CPU, the tensors share the arrays' memory."""
        tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
        return tensors if self.device.type == "cpu" else self._in_one_transfer(tensors)

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        """Return the tensor as an array, waiting for the transfer to finish."""
        if self.device.type == "cpu":
            return tensor.contiguous().numpy()
        return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=self._pinned).copy_(tensor).numpy()

    def _in_one_transfer(self, tensors: list[Tensor]) -> list[Tensor]:
        starts = np.cumsum([0, *(round_up_to_multiple(tensor.nbytes, _ALIGNMENT) for tensor in tensors)]).tolist()

        def views(buffer: Tensor) -> list[Tensor]:
            return [
                buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                for start, tensor in zip(starts, tensors, strict=False)
            ]

        # PyTorch keeps pinned buffers for reuse, and hands none out again before its transfer is done.
        staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._pinned)
        for view, tensor in zip(views(staged), tensors, strict=True):
            view.copy_(tensor)
        return views(staged.to(self.device, non_blocking=True))


@dataclass(frozen=True)
class MicroBatchPlan:
    indices: NDArray[np.int64]
    """[micro-batches, P, size]"""
    sample_weights: Floats
    """[micro-batches, P, size]: one over the size of the sample's minibatch, or 0 for padding."""
    completes: NDArray[np.bool_]
    """[micro-batches, P]: whether this is the end of one of the member's minibatches."""


def plan_micro_batches(batches: Sequence[Batch | None], spec: NetworkSpec, on_cpu: bool) -> MicroBatchPlan:
    """Choose the cheapest micro-batch size, and assign the samples. An LSTM's sequence is never split."""
    minibatch_sizes = [np.diff(batch.bounds) if batch else np.zeros(0, np.int64) for batch in batches]
    sequence = max((batch.trunk_inputs.sequence_length for batch in batches if batch and batch.trunk_inputs), default=1)

    def count(size: int) -> int:
        return max(int((-(-lengths // size)).sum()) for lengths in minibatch_sizes)

    sizes = np.unique(np.concatenate(minibatch_sizes)).tolist()
    overhead = _OVERHEAD_SAMPLES
    candidates = {-(-size // pieces) for size in sizes for pieces in (1, 2, 3)}
    if spec.images:
        max_images = IMAGES_AT_ONCE["cpu"] if on_cpu else max(IMAGES_AT_ONCE["gpu"] // len(batches), 1)
        candidates = {-(-size // -(-size // max_images)) for size in candidates}
        overhead = _OVERHEAD_IMAGES if on_cpu else overhead
    whole_sequences = sorted({round_up_to_multiple(size, sequence) for size in candidates})
    size = min(whole_sequences, key=lambda size: count(size) * (len(batches) * size + overhead))

    indices = np.zeros((count(size), len(batches), size), np.int64)
    sample_weights = np.zeros(indices.shape, np.float32)
    completes = np.zeros(indices.shape[:2], np.bool_)
    for p, (batch, lengths) in enumerate(zip(batches, minibatch_sizes, strict=True)):
        if batch is None:
            continue
        pieces = -(-lengths // size)
        ends = np.cumsum(pieces)
        # Padding repeats a sample of its own minibatch, so it overflows only if a real sample does.
        indices[: ends[-1], p] = np.repeat(batch.order[batch.bounds[:-1]], pieces)[:, None]
        positions = np.arange(len(batch.order)) + np.repeat((ends - pieces) * size - batch.bounds[:-1], lengths)
        indices[positions // size, p, positions % size] = batch.order
        sample_weights[positions // size, p, positions % size] = np.repeat(1 / lengths, lengths)
        completes[ends - 1, p] = True
    return MicroBatchPlan(indices, sample_weights, completes)


class Targets(NamedTuple):
    """The fields of Samples that the loss reads, for one micro-batch on the device."""

    actions: Tensor
    masks: Tensor
    chosen: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor


class MicroBatches:
    """Images stay on the host, perhaps compressed, and move a micro-batch at a time. Other data moves only once."""

    def __init__(self, batches: Sequence[Batch | None], spec: NetworkSpec, link: DeviceLink) -> None:
        self._batches, self._link = batches, link
        self._row_size, self._pixel_bytes = spec.row_size, spec.pixel_bytes
        first = next(batch for batch in batches if batch)
        self._trunk_inputs = first.trunk_inputs if spec.is_recurrent else None
        self._action_size = spec.head.action_size
        (self._table,) = link.to_device(as_columns([self._rows(batch) if batch else None for batch in batches]))
        self._plan = plan = plan_micro_batches(batches, spec, link.device.type == "cpu")
        # A member without a batch never steps, so any settings will do for it.
        settings = np.array([(batch or first).settings for batch in batches], np.float32)
        self.settings, *self._schedule = link.to_device(
            settings, plan.indices, plan.sample_weights, plan.completes[..., None]
        )

    def __iter__(self) -> Iterator[tuple[StackInputs, Targets, Tensor, Tensor, NDArray[np.bool_]]]:
        """Yield inputs, targets, sample weights, and the plan's `completes` both on the device and on the host."""
        for step, (indices, sample_weights, completes) in enumerate(zip(*self._schedule, strict=True)):
            inputs, rest = self._take(indices, self._plan.indices[step])
            actions, masks, scalars = rest.split([self._action_size, rest.shape[1] - self._action_size - 5, 5], dim=1)
            targets = Targets(actions, masks, *scalars.unbind(1))
            yield inputs, targets, sample_weights, completes, self._plan.completes[step]

    def _take(self, indices: Tensor, host_indices: NDArray[np.int64]) -> tuple[StackInputs, Tensor]:
        """Gather [P, B] samples. Return the networks' inputs, and the other fields of Samples as [P, fields, B]."""
        gathered = self._table.gather(2, indices[:, None].expand(-1, self._table.shape[1], -1))
        inputs = StackInputs(gathered[:, : self._row_size], self._pixels(host_indices))
        rest = gathered[:, self._row_size :]
        if self._trunk_inputs is None:
            return inputs, rest
        shape = self._trunk_inputs.recurrent_state.shape[1:]
        size = int(np.prod(shape))
        rest, recurrent_state, restarts = rest.split([rest.shape[1] - size - 1, size, 1], dim=1)
        length = self._trunk_inputs.sequence_length
        recurrent_state, restarts = recurrent_state.unflatten(1, shape), restarts[:, 0]
        return inputs._replace(recurrent_state=recurrent_state, restarts=restarts, sequence_length=length), rest

    def _rows(self, batch: Batch) -> Floats:
        if self._trunk_inputs is None or batch.trunk_inputs is None:
            return np.column_stack(batch.samples)
        recurrent_state = batch.trunk_inputs.recurrent_state
        return np.column_stack(
            [*batch.samples, recurrent_state.reshape(len(recurrent_state), -1), batch.trunk_inputs.restarts]
        )

    def _pixels(self, indices: NDArray[np.int64]) -> Tensor | None:
        if not self._pixel_bytes:
            return None
        shape = (indices.shape[1], self._pixel_bytes)
        parts = [
            batch.trunk_inputs.pixels(member_indices) if batch and batch.trunk_inputs else np.zeros(shape, np.uint8)
            for batch, member_indices in zip(self._batches, indices, strict=True)
        ]
        return self._link.to_device(np.stack(parts) if len(parts) > 1 else parts[0][None])[0]


def as_columns(members: Sequence[Floats | None]) -> Floats:
    """Transpose each member's rows into one [P, fields, samples] array, padded with zeros."""
    longest = max((rows for rows in members if rows is not None), key=len)
    padded = np.zeros((len(members), *longest.shape[::-1]), np.float32)
    for columns, rows in zip(padded, members, strict=True):
        if rows is not None:
            columns[:, : len(rows)] = rows.T
    return padded
