"""Lays the minibatches of a stack's members side by side, so that they take their i-th gradient step together.

Members differ in their number of minibatches and in the sizes of those, so the rest is padding with a weight of 0.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from evopuffer.envs.buffers import round_up_to_multiple
from evopuffer.learners.torch import graphs
from evopuffer.learners.torch.link import DeviceLink
from evopuffer.learners.torch.network import StackInputs
from evopuffer.networks.spec import NetworkSpec
from evopuffer.ppo.objective import Batch, Indices, Samples

_SCALARS = len(Samples._fields) - Samples._fields.index("chosen")


def minibatches(
    batches: Sequence[Batch | None], spec: NetworkSpec, link: DeviceLink
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield each step's samples as [P, B, fields], for `unpack`, their weights as [P, B], and their pixels."""
    # A member without a batch is given another's, and has only padding.
    first = next(filter(None, batches))
    filled = [batch or first for batch in batches]
    tables = [_table(batch, link) for batch in filled]
    table, orders = torch.cat(tables), torch.cat([link.tensor(batch.order) for batch in filled])

    starts, sizes = np.zeros((2, max(len(batch.bounds) for batch in filled) - 1, len(batches), 1), np.int64)
    for p, batch in enumerate(batches):
        if batch:
            starts[: len(batch.bounds) - 1, p, 0] = batch.bounds[:-1]
            sizes[: len(batch.bounds) - 1, p, 0] = np.diff(batch.bounds)
    widths = sizes.max(axis=(1, 2))
    if graphs.has_graphs(link):
        widths = _fixed_widths(widths, first.sequence_length)

    starts += _starts([len(batch.order) for batch in filled])
    firsts, counts, table_starts = link.to_device(starts, sizes, _starts(list(map(len, tables))))
    ranks = torch.arange(int(widths.max()), device=link.device)
    # Padding repeats a sample of its own minibatch, so it overflows only if a real sample does.
    indices = orders[firsts + torch.where(ranks < counts, ranks, 0)]
    weights = (ranks < counts) / counts.clamp(min=1)
    rows, pixels = indices + table_starts, table.new_zeros(0)
    for step, width in enumerate(widths.tolist()):
        if spec.images:
            own = indices[step, :, :width]
            parts = [link.tensor(batch.pixels(own[p])) for p, batch in enumerate(filled) if batch.pixels]
            pixels = torch.stack(parts) if len(parts) > 1 else parts[0][None]
        samples = table.index_select(0, rows[step, :, :width].flatten()).unflatten(0, (len(batches), width))
        yield samples, weights[step, :, :width], pixels


def unpack(spec: NetworkSpec, rows: Tensor, pixels: Tensor, sequence_length: int) -> tuple[StackInputs, Samples]:
    """Take [P, B, fields] apart into the networks' inputs, and samples as [P, ..., B]."""
    recurrent_sizes = math.prod(spec.recurrent_shape), int(spec.is_recurrent)
    mask_size = rows.shape[2] - spec.row_size - spec.head.action_size - _SCALARS - sum(recurrent_sizes)
    sizes = [spec.row_size, spec.head.action_size, mask_size, _SCALARS, *recurrent_sizes]
    features, actions, masks, scalars, states, uses_stored = rows.mT.contiguous().split(sizes, 1)
    inputs = StackInputs(features, pixels)
    if spec.is_recurrent:
        states = states.unflatten(1, spec.recurrent_shape)
        inputs = StackInputs(features, pixels, states, uses_stored[:, 0], sequence_length)
    return inputs, Samples(features, actions, masks, *scalars.unbind(1))


def _table(batch: Batch, link: DeviceLink) -> Tensor:
    """Return a row for each sample, so that one call gathers a minibatch."""
    fields = list(batch.samples)
    if batch.sequences:
        fields += [batch.sequences.states, batch.sequences.uses_stored]
    return torch.cat([link.tensor(field)[..., None].flatten(1).float() for field in fields], 1)


def _starts(lengths: Sequence[int]) -> Indices:
    return np.cumsum([0, *lengths[:-1]])[:, None]


def _fixed_widths(widths: Indices, sequence_length: int) -> Indices:
    """A graph needs a fixed width, and the last minibatch of an epoch has any size up to 1.5 times the others."""
    usual = round_up_to_multiple(int(np.median(widths)), 2 * sequence_length)
    return np.where(widths <= usual, usual, max(widths.max(), usual * 3 // 2))
