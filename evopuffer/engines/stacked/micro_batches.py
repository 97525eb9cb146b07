"""Members' unlike minibatches as one sequence of micro-batches of a common size.

A member's gradient accumulates until its minibatch is complete, and only then does it step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from evopuffer.engines.protocol import IMAGES_AT_ONCE, Batch
from evopuffer.policy.network import Floats, NetworkSpec

# The fixed cost of a micro-batch, as the number of samples, over all members, that cost as much.
_OVERHEAD_SAMPLES = 2000
_OVERHEAD_IMAGES = 8


@dataclass(frozen=True)
class MicroBatches:
    indices: NDArray[np.int64]
    """[micro-batches, P, size]"""
    shares: Floats
    """The same shape: one over the size of the sample's minibatch, or 0 for padding."""
    completes: NDArray[np.bool_]
    """[micro-batches, P]: whether this is the end of one of the member's minibatches."""


def plan_micro_batches(batches: Sequence[Batch | None], spec: NetworkSpec, on_cpu: bool) -> MicroBatches:
    """No run of an LSTM's samples is ever split."""
    lengths = [np.diff(batch.bounds) if batch else np.zeros(0, np.int64) for batch in batches]
    run = max((batch.context.sequence for batch in batches if batch and batch.context), default=1)

    def count(size: int) -> int:
        return max(int((-(-member // size)).sum()) for member in lengths)

    sizes, overhead = np.unique(np.concatenate(lengths)).tolist(), _OVERHEAD_SAMPLES
    candidates = {-(-size // pieces) for size in sizes for pieces in (1, 2, 3)}
    if spec.trunk and spec.trunk.images:
        most = IMAGES_AT_ONCE["cpu"] if on_cpu else max(IMAGES_AT_ONCE["gpu"] // len(batches), 1)
        candidates = {-(-size // -(-size // most)) for size in candidates}
        overhead = _OVERHEAD_IMAGES if on_cpu else overhead
    whole_runs = sorted({-(-size // run) * run for size in candidates})
    size = min(whole_runs, key=lambda size: count(size) * (len(batches) * size + overhead))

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
