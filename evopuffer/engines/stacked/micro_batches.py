"""Members' unlike minibatches as one sequence of micro-batches of a common size.

A member's gradient accumulates until its minibatch is complete, and only then does it step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.protocol import Batch
from evopuffer.policy.network import Floats

# The fixed cost of a micro-batch, as the number of samples, over all members, that cost as much.
_OVERHEAD_SAMPLES = 2000


@dataclass(frozen=True)
class MicroBatches:
    indices: NDArray[np.int64]
    """[micro-batches, P, size]"""
    shares: Floats
    """The same shape: one over the size of the sample's minibatch, or 0 for padding."""
    completes: NDArray[np.bool_]
    """[micro-batches, P]: whether this is the end of one of the member's minibatches."""


def plan_micro_batches(batches: Sequence[Batch | None]) -> MicroBatches:
    lengths = [np.diff(batch.bounds) if batch else np.zeros(0, np.int64) for batch in batches]

    def count(size: int) -> int:
        return max(int((-(-member // size)).sum()) for member in lengths)

    sizes = np.unique(np.concatenate(lengths)).tolist()
    candidates = sorted({-(-size // pieces) for size in sizes for pieces in (1, 2, 3)})
    size = min(candidates, key=lambda size: count(size) * (len(batches) * size + _OVERHEAD_SAMPLES))

    indices = np.zeros((count(size), len(batches), size), np.int64)
    shares = np.zeros(indices.shape, np.float32)
    completes = np.zeros(indices.shape[:2], np.bool_)
    for p, (batch, member) in enumerate(zip(batches, lengths, strict=True)):
        if batch is None:
            continue
        pieces = -(-member // size)
        ends = np.cumsum(pieces)
        # Padding repeats a sample of its own minibatch, so it overflows only if a real sample does.
        indices[: ends[-1], p] = np.repeat(batch.order[batch.bounds[:-1]], pieces)[:, None]
        places = np.arange(len(batch.order)) + np.repeat((ends - pieces) * size - batch.bounds[:-1], member)
        indices[places // size, p, places % size] = batch.order
        shares[places // size, p, places % size] = np.repeat(1 / member, member)
        completes[ends - 1, p] = True
    return MicroBatches(indices, shares, completes)
