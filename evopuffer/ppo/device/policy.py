"""The policy of one shape bucket on the device: its normalizers, its networks and its action distribution."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from evopuffer.learners.torch.bucket import Forward, ShapeBucket
from evopuffer.learners.torch.network import StackInputs
from evopuffer.networks.spec import LOG_STD
from evopuffer.ppo.device.normalizers import DeviceNormalizers
from evopuffer.ppo.objective import IMAGES_AT_ONCE
from evopuffer.ppo.policy import BatchedPolicy

# IMAGES_AT_ONCE is for Atari's images. Smaller ones go in batches of as many bytes.
_ATARI_BYTES = 4 * 84 * 84
# On a CPU, the activations of more samples than this would leave the cache. On a GPU, the limit only bounds memory.
_SAMPLES_AT_ONCE = {"cpu": 4096, "gpu": 2**20}


class BucketPolicy:
    def __init__(self, policy: BatchedPolicy, bucket: ShapeBucket, positions: Sequence[int]) -> None:
        """`positions` are those of the bucket's members in `policy`."""
        self.bucket, self.positions, self.spec, self.link = bucket, list(positions), policy.spec, bucket.link
        self.members: slice | Tensor = slice(positions[0], positions[-1] + 1)
        """This picks the bucket's members from a tensor of all of the process's. A slice does so without a copy."""
        if positions[-1] - positions[0] >= len(positions):
            (self.members,) = self.link.to_device(np.array(positions))
        self.normalizers = DeviceNormalizers(*self._moments(policy), self.spec.row_size, self.link)
        self.is_diverged = torch.zeros(len(positions), 1, dtype=torch.bool, device=self.link.device)
        kind = "cpu" if self.link.device.type == "cpu" else "gpu"
        at_once = _SAMPLES_AT_ONCE[kind]
        if self.spec.images:
            at_once = min(at_once, IMAGES_AT_ONCE[kind] * max(_ATARI_BYTES // self.spec.pixel_bytes, 1))
        self.samples_at_once = max(at_once // len(positions), 1)
        """The most samples of each member in one pass through the networks."""

    def load(self, policy: BatchedPolicy) -> None:
        self.normalizers.load(*self._moments(policy))
        self.is_diverged.copy_(self.link.to_device(np.array(policy.diverged)[self.positions, None])[0])

    def inputs(self, observations: Tensor, pixels: Tensor | None, recurrent_state: Tensor | None) -> StackInputs:
        """Turn raw tensors of [P, n, ...] into the networks' inputs."""
        state = None if recurrent_state is None else recurrent_state.movedim(1, -1)
        return StackInputs(self.normalizers.normalize(observations), pixels, state)

    def act(self, inputs: StackInputs, masks: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Forward]:
        """Return raw actions as [P, n, action size], their log-probabilities, and the forward pass."""
        forward = self.bucket.forward(inputs, runs_critic=False)
        assert forward.outputs is not None
        log_std = self.bucket.tensors.get(LOG_STD)
        actions = self.bucket.stack.distribution.sample(forward.outputs, log_std, masks.mT, noise.mT).mT
        return actions, self.log_probs(forward.outputs, actions, masks), forward

    def log_probs(self, outputs: Tensor, actions: Tensor, masks: Tensor) -> Tensor:
        log_std = self.bucket.tensors.get(LOG_STD)
        return self.bucket.stack.distribution.log_prob_and_entropy(outputs, log_std, actions.mT, masks.mT)[0]

    def _moments(self, policy: BatchedPolicy) -> tuple[list[Any], list[Any]]:
        observations, returns = policy.observation_moments, policy.return_moments
        return [observations[p] for p in self.positions], [returns[p] for p in self.positions]
