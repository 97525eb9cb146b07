"""The losses of engines/protocol.py for the whole stack. Samples are [P, ..., B] and settings are [P, 1]."""

from collections.abc import Mapping

import torch
from torch import Tensor

from evopuffer.engines.stacked.stack import Stack
from evopuffer.policy.network import LOG_STD
from evopuffer.rollout.acting import HALF_LOG_TWO_PI


def ppo_loss(
    stack: Stack, tensors: Mapping[str, Tensor], samples: Tensor, shares: Tensor, settings: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The sum of the members' losses, and their parts of the first five STATISTICS as [P, 5].

    `samples` holds the fields of Samples one below the other. `shares` weighs each sample: one over the
    size of its minibatch, or 0 for padding.
    """
    spec = stack.specs[0]
    features, actions, scalars = samples.split([spec.inputs, spec.head.action_size, 4], dim=1)
    old_log_probs, old_values, advantages, returns = scalars.unbind(1)

    outputs = stack.forward(tensors, "actor", features)
    if spec.head.discrete:
        log_probs, entropies = _categorical(outputs, actions)
    else:
        log_probs, entropies = _gaussian(outputs, tensors[LOG_STD], actions)
    log_ratios = log_probs - old_log_probs
    ratios, clip = log_ratios.exp(), settings["clip_range"]
    policy_losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)

    values, limit = stack.forward(tensors, "critic", features)[:, 0], settings["value_clip_range"]
    clipped_values = values.clamp(old_values - limit, old_values + limit)
    value_losses = 0.5 * torch.maximum((values - returns).square(), (clipped_values - returns).square())

    losses = policy_losses + settings["value_coef"] * value_losses - settings["entropy_coef"] * entropies
    with torch.no_grad():
        outside = (ratios - 1).abs() > clip
        statistics = torch.stack([policy_losses, value_losses, entropies, ratios - 1 - log_ratios, outside], 1)
    return (losses * shares).sum(), (statistics * shares[:, None]).sum(2)


def _categorical(logits: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(1)
    return log_probs.gather(1, actions.long())[:, 0], -(log_probs.exp() * log_probs).sum(1)


def _gaussian(means: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    normalizer = (log_std + HALF_LOG_TWO_PI).sum(1)
    log_probs = -0.5 * ((actions - means) * (-log_std).exp()).square().sum(1) - normalizer
    return log_probs, (normalizer + 0.5 * means.shape[1]).expand_as(log_probs)
