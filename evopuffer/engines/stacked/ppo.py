"""PPO's loss, optimizer and minibatch loop in PyTorch, for a stack of members. engines/protocol.py has the equations.

Tensors are [P, ..., B], for P members and B samples, and each hyperparameter is a [P, 1] column.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.engines.protocol import ADAM_EPSILON, BETA_1, BETA_2, NORM_EPSILON, STATISTICS, Batch, bias_correction
from evopuffer.engines.stacked.batching import DeviceLink, MicroBatches, Targets
from evopuffer.engines.stacked.extra_loss import extra_losses
from evopuffer.engines.stacked.network import StackInputs
from evopuffer.networks.spec import LOG_STD, is_critics_own

if TYPE_CHECKING:
    from evopuffer.engines.stacked.engine import ShapeBucket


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

    def __init__(self, tensors: Mapping[str, Tensor], steps: NDArray[np.int64], link: DeviceLink) -> None:
        self._weights, self._first, self._second = (tensors[k] for k in ("weights", "first_moments", "second_moments"))
        corrections = link.to_device(bias_correction(BETA_1, steps), bias_correction(BETA_2, steps))
        self._first_correction, self._second_correction = corrections
        self._ones, self._scratch = torch.ones_like(self._first), torch.empty_like(self._first)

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


def ppo_update(
    bucket: "ShapeBucket", batches: Sequence[Batch | None], is_critic_only: bool, is_out_of_time: Callable[[], bool]
) -> Tensor:
    """Run every epoch, and return each member's steps, divergence and STATISTICS. Nothing here waits for a GPU.

    Minibatches of different sizes are cut into micro-batches of one size. A member accumulates its gradient until its
    minibatch is complete, and then steps.
    """
    micro_batches = MicroBatches(batches, bucket.stack.specs[0], bucket.link)
    settings, gradient = micro_batches.settings, torch.zeros_like(bucket.on_device["weights"])
    means, totals, steps = (gradient.new_zeros((len(batches), n)) for n in (len(STATISTICS) - 1, len(STATISTICS), 1))
    diverged = torch.zeros_like(steps, dtype=torch.bool)
    running = ~diverged
    learning_rates = settings["learning_rate"].expand_as(gradient).clone()
    for name, rates in bucket.stack.views(learning_rates).items():
        if name.startswith("critic."):
            rates.mul_(settings["critic_lr_scale"][..., None])
    trained = [leaf for name, leaf in bucket.tensors.items() if not is_critic_only or is_critics_own(name)]
    (is_trained,) = bucket.link.to_device(bucket.is_critic_weight) if is_critic_only else [None]

    for inputs, targets, sample_weights, completes, completes_on_host in micro_batches:
        if is_out_of_time():
            break
        with torch.enable_grad():
            losses, statistics = _losses(bucket, inputs, targets, settings, is_critic_only)
            loss = (losses * sample_weights).sum()
        # A user's encoder may have parameters that it never uses.
        parts = dict(zip(trained, torch.autograd.grad(loss, trained, materialize_grads=True), strict=True))
        all_parts = [parts[leaf] if leaf in parts else torch.zeros_like(leaf) for leaf in bucket.tensors.values()]
        gradient += torch.cat([part.reshape(len(part), -1) for part in all_parts], 1)
        means += (statistics * sample_weights[:, None]).sum(2)
        if not completes_on_host.any():
            continue

        # A member's update ends at a gradient that is not finite, or at a KL above its target.
        norm = torch.linalg.vector_norm(gradient, dim=1, keepdim=True)
        is_due = completes & running
        diverged |= is_due & ~norm.isfinite()
        stepping = is_due & ~diverged & ~(means[:, STATISTICS.index("approx_kl"), None] > settings["target_kl"])
        running &= stepping | ~is_due
        # Reading a tensor would make the host wait for a GPU, so a GPU continues with every step masked.
        if gradient.is_cpu and not running.any():
            break
        scale = (settings["max_grad_norm"] / (norm + NORM_EPSILON)).clamp_(max=1) * stepping
        moving = stepping if is_trained is None else stepping & is_trained
        bucket.optimizer.step((gradient * scale).nan_to_num_(0, 0, 0), learning_rates, moving)
        steps += stepping
        totals += torch.where(stepping, torch.cat([means, norm], 1), 0)
        gradient = gradient.zero_() if completes_on_host.all() else gradient.mul_((~completes).float())
        means.masked_fill_(completes, 0)
    return torch.cat([steps, diverged, totals], 1)


def _losses(
    bucket: "ShapeBucket", inputs: StackInputs, targets: Targets, settings: Mapping[str, Tensor], is_critic_only: bool
) -> tuple[Tensor, Tensor]:
    """Run the networks, and return `ppo_loss` with any extra term added."""
    outputs, values = bucket.forward(inputs, is_critic_only)
    if outputs is None:
        # The actor is unchanged, so every ratio is 1.
        return ppo_loss(targets.log_probs, torch.zeros_like(values), values, targets, settings)
    log_std, distribution = bucket.tensors.get(LOG_STD), bucket.stack.distribution
    log_probs, entropies = distribution.log_prob_and_entropy(outputs, log_std, targets.actions, targets.masks)
    losses, statistics = ppo_loss(log_probs, entropies, values, targets, settings)
    if bucket.extra_loss:
        results = outputs, log_probs, values
        losses = losses + extra_losses(bucket.extra_loss, bucket.stack, bucket.tensors, inputs, targets, results)
    return losses, statistics
