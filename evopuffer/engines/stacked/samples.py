"""A group's samples on its device, and micro-batches of them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.engines.protocol import Batch
from evopuffer.engines.stacked.link import Link
from evopuffer.engines.stacked.trunk import StackInputs
from evopuffer.policy.network import Floats, NetworkSpec


class DeviceSamples:
    """Images stay on the host, perhaps compressed, and cross a micro-batch at a time. The rest crosses once."""

    def __init__(self, batches: Sequence[Batch | None], spec: NetworkSpec, link: Link) -> None:
        self._batches, self._link, self._inputs = batches, link, spec.row_size
        self._pixel_bytes = sum(image.nbytes for image in spec.trunk.images) if spec.trunk else 0
        first = next(batch for batch in batches if batch)
        self._context = first.context if spec.trunk and spec.trunk.lstm else None
        (self._table,) = link.to_device(as_columns([self._rows(batch) if batch else None for batch in batches]))

    def take(self, indices: Tensor, on_host: NDArray[np.int64]) -> tuple[StackInputs, Tensor]:
        """What the networks read, and the other fields of Samples one below the other. Both indices are [P, B]."""
        chosen = self._table.gather(2, indices[:, None].expand(-1, self._table.shape[1], -1))
        inputs, rest = StackInputs(chosen[:, : self._inputs], self._pixels(on_host)), chosen[:, self._inputs :]
        if self._context is None:
            return inputs, rest
        shape = self._context.memory.shape[1:]
        size = int(np.prod(shape))
        rest, memory, restarts = rest.split([rest.shape[1] - size - 1, size, 1], dim=1)
        sequence = self._context.sequence
        return inputs._replace(memory=memory.unflatten(1, shape), restarts=restarts[:, 0], sequence=sequence), rest

    def _rows(self, batch: Batch) -> Floats:
        if self._context is None or batch.context is None:
            return np.column_stack(batch.samples)
        memory = batch.context.memory
        return np.column_stack([*batch.samples, memory.reshape(len(memory), -1), batch.context.restarts])

    def _pixels(self, indices: NDArray[np.int64]) -> Tensor | None:
        if not self._pixel_bytes:
            return None
        blank = (indices.shape[1], self._pixel_bytes)
        parts = [
            batch.context.pixels(own) if batch and batch.context else np.zeros(blank, np.uint8)
            for batch, own in zip(self._batches, indices, strict=True)
        ]
        return self._link.to_device(np.stack(parts) if len(parts) > 1 else parts[0][None])[0]


def as_columns(members: Sequence[Floats | None]) -> Floats:
    """Each member's rows as columns of one [P, fields, samples] array, padded with zeros."""
    longest = max((rows for rows in members if rows is not None), key=len)
    padded = np.zeros((len(members), *longest.shape[::-1]), np.float32)
    for place, rows in zip(padded, members, strict=True):
        if rows is not None:
            place[:, : len(rows)] = rows.T
    return padded
