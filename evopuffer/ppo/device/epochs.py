"""Shuffles a shape bucket's samples into minibatches on the device, and takes the gradient steps.

All members take their i-th step together, each on a minibatch of its own size. The steps in a row are therefore those
of the member that takes the most, however many members there are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.learners.torch.graphs import GraphedStep
from evopuffer.learners.torch.ppo import GradientSteps
from evopuffer.ppo.batches import epoch_counts, sequences_per_minibatch
from evopuffer.ppo.device.rollout import take
from evopuffer.ppo.device.samples import BucketSamples


class Epochs:
    """The minibatches hold whole sequences of `sequence_length` samples. A member with 0 epochs takes no part."""

    def __init__(
        self,
        samples: BucketSamples,
        settings: Tensor,
        epochs: Sequence[int],
        minibatch_sizes: Sequence[int],
        sequence_length: int,
        is_critic_only: bool,
    ) -> None:
        self._samples, self._length, self.is_critic_only = samples, sequence_length, is_critic_only
        self._policy = policy = samples.policy
        self._epochs = np.array(epochs)[:, None]
        self._sizes = np.array([sequences_per_minibatch(size, sequence_length) for size in minibatch_sizes])[:, None]
        self._epochs_on_device, self._sizes_on_device = policy.link.to_device(self._epochs, self._sizes)
        self._gradient_steps = steps = GradientSteps(policy.bucket, settings, is_critic_only)
        self.outcomes = steps.outcomes

        # After a reset the earlier rollouts fill up one by one, and the tensors have to fit every stage of that.
        stages = [self._counts(np.array(age)) for age in range(1, samples.rollout.slots + 1)]
        self._width = max(int((-(-sequences // batches))[self._epochs > 0].max()) for sequences, batches in stages)
        shape = self._step_count(np.array(samples.rollout.slots)), len(epochs), self._width * sequence_length
        self._keys = settings.new_zeros((len(epochs), max(epochs), int(stages[-1][0].max())))
        self._indices = settings.new_zeros(shape, dtype=torch.int64)
        self._weights = settings.new_zeros(shape)
        self._step_number = settings.new_zeros(1, dtype=torch.int64)

        planned = [self._indices, self._weights, self._step_number, *steps.changed]
        self._plan = GraphedStep("shuffling", self._shuffle, planned)
        learned = [self._step_number, *steps.changed, *policy.bucket.on_device.values()]
        # A user's loss may read values on the host, or change from call to call.
        self._step = GraphedStep("learning", self._learn, learned, may_capture=not policy.bucket.extra_loss)

    def run(self, ages: NDArray[np.int64], generator: torch.Generator, is_out_of_time: Callable[[], bool]) -> None:
        self._keys.uniform_(generator=generator)
        self._plan()
        for _ in range(self._step_count(ages)):
            if is_out_of_time() or self._gradient_steps.has_ended:
                break
            self._step()
        self._policy.is_diverged |= self.outcomes[:, 1:2] > 0

    def _counts(self, ages: NDArray[np.int64]) -> tuple[Any, Any]:
        samples = self._samples
        blocks = (samples.slots < ages.reshape(-1, 1)).sum(1, keepdims=True)
        return epoch_counts(blocks * samples.rollout.width * samples.rollout.horizon, self._length, self._sizes)

    def _step_count(self, ages: NDArray[np.int64]) -> int:
        return int((self._counts(ages)[1] * self._epochs).max())

    def _shuffle(self) -> None:
        """Write each step's samples and their weights, as [steps, P, B]. Padding has a weight of 0."""

        def numbers(count: int) -> Tensor:
            return torch.arange(count, device=self._keys.device)

        samples, (members, epochs, most) = self._samples, self._keys.shape
        sequences, batches = epoch_counts(samples.counts, self._length, self._sizes_on_device)
        # Sequences that a member does not have yet get keys above 1, and so come last.
        order = (self._keys + 2 * (numbers(most) >= sequences[..., None])).argsort(dim=2, stable=True)
        step = numbers(len(self._indices))[:, None, None]
        epoch, batch = step // batches, step % batches
        start, stop = batch * sequences // batches, (batch + 1) * sequences // batches
        ranks = start + numbers(self._width)
        is_used = (ranks < stop) & (epoch < self._epochs_on_device) & ~self._policy.is_diverged
        # Padding repeats a sample of its own minibatch, so it overflows only if a real sample does.
        ranks = torch.where(ranks < stop, ranks, start)
        member = numbers(members)[:, None]
        firsts = take(order.flatten(), (member * epochs + epoch.clamp(max=epochs - 1)) * most + ranks) * self._length
        # The last sequence may wrap around to the first samples.
        indices = (firsts[..., None] + numbers(self._length)).flatten(2) % samples.counts
        self._indices.copy_(indices + member * samples.per_member)
        weights = take(samples.weights, self._indices) * is_used.repeat_interleave(self._length, 2)
        self._weights.copy_(weights / weights.sum(2, keepdim=True).clamp_(min=torch.finfo(weights.dtype).tiny))
        self._step_number.zero_()
        self._gradient_steps.begin()

    def _learn(self) -> None:
        indices, weights = (planned.index_select(0, self._step_number)[0] for planned in (self._indices, self._weights))
        at_once = max(self._policy.samples_at_once // self._length, 1) * self._length
        for micro_indices, micro_weights in zip(indices.split(at_once, 1), weights.split(at_once, 1), strict=True):
            self._gradient_steps.accumulate(*self._samples.minibatch(micro_indices, self._length), micro_weights)
        self._gradient_steps.step(weights.any(1, keepdim=True))
        self._step_number += 1
