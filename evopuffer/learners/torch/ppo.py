"""PPO's loss, optimizer and minibatch loop in PyTorch, for a stack of members. ppo/objective.py has the equations.

Tensors are [P, ..., B], for P members and B samples, and each hyperparameter is a [P, 1] column.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.learners.torch.batching import MicroBatches, Targets
from evopuffer.learners.torch.extra_loss import extra_losses
from evopuffer.learners.torch.network import StackInputs
from evopuffer.networks.spec import LOG_STD, Floats, is_critics_own
from evopuffer.ppo.objective import (
    ADAM_EPSILON,
    BETA_1,
    BETA_2,
    NORM_EPSILON,
    STATISTICS,
    Batch,
    Settings,
    bias_correction,
)

if TYPE_CHECKING:
    from evopuffer.learners.torch.bucket import ShapeBucket


def ppo_loss(
    log_probs: Tensor, entropies: Tensor, values: Tensor, targets: Targets, settings: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return each sample's loss, and its contribution to the first five STATISTICS."""
    # Where the env forced the action, only the critic learns.
    log_ratios = (log_probs - targets.log_probs) * targets.chosen
    entropies, advantages = entropies * targets.chosen, targets.advantages * targets.chosen

    ratios, clip = log_ratios.exp(), settings["clip_range"]
    policy_losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)

    limit = settings["value_clip_range"]
    clipped_values = values.clamp(targets.values - limit, targets.values + limit)
    value_losses = 0.5 * torch.maximum((values - targets.returns).square(), (clipped_values - targets.returns).square())

    losses = policy_losses + settings["value_coef"] * value_losses - settings["entropy_coef"] * entropies
    with torch.no_grad():
        approx_kl, is_clipped = ratios - 1 - log_ratios, (ratios - 1).abs() > clip
        return losses, torch.stack([policy_losses, value_losses, entropies, approx_kl, is_clipped], 1)


class StackedAdam:
    """Adam (Kingma and Ba, 2015) on [P, size] tensors, with a learning rate for each weight and a step mask."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` has the weights, both moments, and what `corrections` returns."""
        self._weights, self._first, self._second = (tensors[k] for k in ("weights", "first_moments", "second_moments"))
        self._first_correction, self._second_correction = tensors["first_correction"], tensors["second_correction"]
        self._ones, self._scratch = torch.ones_like(self._first), torch.empty_like(self._first)

    @staticmethod
    def corrections(steps: NDArray[np.int64]) -> dict[str, Floats]:
        return {"first_correction": bias_correction(BETA_1, steps), "second_correction": bias_correction(BETA_2, steps)}

    def step(self, gradient: Tensor, learning_rates: Tensor, stepping: Tensor) -> None:
        """Step the members, or the weights, where `stepping` is true. The gradient has to be finite everywhere."""
        blend_1, blend_2 = stepping * (1 - BETA_1), stepping * (1 - BETA_2)
        self._first.lerp_(gradient, blend_1)
        self._second.lerp_(torch.square(gradient, out=self._scratch), blend_2)
        self._first_correction.lerp_(self._ones, blend_1)
        self._second_correction.lerp_(self._ones, blend_2)
        denominator = torch.div(self._second, self._second_correction, out=self._scratch).sqrt_().add_(ADAM_EPSILON)
        direction = torch.div(self._first, denominator.mul_(self._first_correction), out=denominator)
        self._weights.addcmul_(direction, -learning_rates * stepping)


class GradientSteps:
    """The gradient steps of one update of a shape bucket. Nothing here waits for a GPU, so a graph can replay it."""

    def __init__(self, bucket: "ShapeBucket", settings: Tensor, is_critic_only: bool) -> None:
        """`settings` is [P, len(Settings)]. The caller may change it in place before each `begin`."""
        self._bucket, self._is_critic_only = bucket, is_critic_only
        self._settings = dict(zip(Settings._fields, settings.split(1, dim=1), strict=True))
        self._trained = [leaf for name, leaf in bucket.tensors.items() if not is_critic_only or is_critics_own(name)]
        self._gradient = torch.zeros_like(bucket.on_device["weights"])
        self._learning_rates = torch.zeros_like(self._gradient)
        self._means = self._gradient.new_zeros((len(settings), len(STATISTICS) - 1))
        self.outcomes = self._gradient.new_zeros((len(settings), 2 + len(STATISTICS)))
        """Each member's gradient steps, whether it has diverged, and the sums of its STATISTICS."""
        self.is_running = self._gradient.new_zeros((len(settings), 1), dtype=torch.bool)
        """A member's update ends at a gradient that is not finite, or at a KL above its target."""
        self.changed = [self._gradient, self._learning_rates, self._means, self.outcomes, self.is_running]

    @property
    def has_ended(self) -> bool:
        """Reading a tensor would make the host wait for a GPU, so a GPU continues with every step masked."""
        return self.is_running.is_cpu and not self.is_running.any()

    def begin(self) -> None:
        self.outcomes.zero_()
        self.is_running.fill_(True)
        self._learning_rates.copy_(self._settings["learning_rate"])
        for name, rates in self._bucket.stack.views(self._learning_rates).items():
            if name.startswith("critic."):
                rates.mul_(self._settings["critic_lr_scale"][..., None])

    def accumulate(self, inputs: StackInputs, targets: Targets, sample_weights: Tensor) -> None:
        """Add the gradient of some samples. The weights of a member's whole minibatch sum to 1."""
        with torch.enable_grad():
            losses, statistics = self._losses(inputs, targets)
            loss = (losses * sample_weights).sum()
        # A user's encoder may have parameters that it never uses.
        parts = dict(zip(self._trained, torch.autograd.grad(loss, self._trained, materialize_grads=True), strict=True))
        all_parts = [parts[leaf] if leaf in parts else torch.zeros_like(leaf) for leaf in self._bucket.tensors.values()]
        self._gradient += torch.cat([part.reshape(len(part), -1) for part in all_parts], 1)
        self._means += (statistics * sample_weights[:, None]).sum(2)

    def step(self, completes: Tensor, keeps_others: bool = False) -> None:
        """Step the members whose minibatch is complete. With `keeps_others`, the rest go on accumulating."""
        gradient, means, settings = self._gradient, self._means, self._settings
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        is_due = completes & self.is_running
        diverges = is_due & ~norm.isfinite()
        stepping = is_due & ~diverges & ~(means[:, STATISTICS.index("approx_kl"), None] > settings["target_kl"])
        self.is_running &= stepping | ~is_due
        scale = (settings["max_grad_norm"] / (norm + NORM_EPSILON)).clamp_(max=1) * stepping
        moving = stepping & self._bucket.is_critic_weight_on_device if self._is_critic_only else stepping
        self._bucket.optimizer.step((gradient * scale).nan_to_num_(0, 0, 0), self._learning_rates, moving)
        self.outcomes += torch.cat([stepping, diverges, torch.where(stepping, torch.cat([means, norm], 1), 0)], 1)
        if keeps_others:
            gradient.mul_((~completes).float())
            means.masked_fill_(completes, 0)
        else:
            gradient.zero_()
            means.zero_()

    def _losses(self, inputs: StackInputs, targets: Targets) -> tuple[Tensor, Tensor]:
        """Run the networks, and return `ppo_loss` with any extra term added."""
        bucket = self._bucket
        outputs, values, _ = bucket.forward(inputs, runs_actor=not self._is_critic_only)
        assert values is not None
        if outputs is None:
            # The actor is unchanged, so every ratio is 1.
            return ppo_loss(targets.log_probs, torch.zeros_like(values), values, targets, self._settings)
        log_std, distribution = bucket.tensors.get(LOG_STD), bucket.stack.distribution
        log_probs, entropies = distribution.log_prob_and_entropy(outputs, log_std, targets.actions, targets.masks)
        losses, statistics = ppo_loss(log_probs, entropies, values, targets, self._settings)
        if log_std is not None and distribution.head.bounds:
            weights = self._settings["bound_coef"] * targets.chosen
            losses = losses + weights * distribution.bound_losses(outputs, log_std)
        if bucket.extra_loss:
            results = outputs, log_probs, values
            losses = losses + extra_losses(bucket.extra_loss, bucket.stack, bucket.tensors, inputs, targets, results)
        return losses, statistics


def ppo_update(
    bucket: "ShapeBucket", batches: Sequence[Batch | None], is_critic_only: bool, is_out_of_time: Callable[[], bool]
) -> Tensor:
    """Run every epoch of batches that the host has prepared, and return `GradientSteps.outcomes`."""
    micro_batches = MicroBatches(batches, bucket.stack.specs[0], bucket.link)
    steps = GradientSteps(bucket, micro_batches.settings, is_critic_only)
    steps.begin()
    for inputs, targets, sample_weights, completes, completes_on_host in micro_batches:
        if is_out_of_time() or steps.has_ended:
            break
        steps.accumulate(inputs, targets, sample_weights)
        if completes_on_host.any():
            steps.step(completes, keeps_others=not completes_on_host.all())
    return steps.outcomes
