"""The losses of engines/protocol.py for the whole stack. Samples are [P, ..., B] and settings are [P, 1]."""

from collections.abc import Mapping

import torch
from torch import Tensor

from evopuffer.engines.stacked.distribution import Distribution


def ppo_loss(
    distribution: Distribution,
    outputs: Tensor,
    log_std: Tensor | None,
    values: Tensor,
    samples: Tensor,
    shares: Tensor,
    settings: Mapping[str, Tensor],
) -> tuple[Tensor, Tensor]:
    """The sum of the members' losses, and their parts of the first five STATISTICS as [P, 5].

    `samples` holds the fields of Samples after the features, one below the other. `shares` weighs each sample: one
    over the size of its minibatch, or 0 for padding.
    """
    action_size = distribution.head.action_size
    actions, masks, scalars = samples.split([action_size, samples.shape[1] - action_size - 5, 5], dim=1)
    chosen, old_log_probs, old_values, advantages, returns = scalars.unbind(1)

    log_probs, entropies = distribution.measure(outputs, log_std, actions, masks)
    log_ratios, entropies, advantages = (log_probs - old_log_probs) * chosen, entropies * chosen, advantages * chosen
    ratios, clip = log_ratios.exp(), settings["clip_range"]
    policy_losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)

    limit = settings["value_clip_range"]
    clipped_values = values.clamp(old_values - limit, old_values + limit)
    value_losses = 0.5 * torch.maximum((values - returns).square(), (clipped_values - returns).square())

    losses = policy_losses + settings["value_coef"] * value_losses - settings["entropy_coef"] * entropies
    with torch.no_grad():
        outside = (ratios - 1).abs() > clip
        statistics = torch.stack([policy_losses, value_losses, entropies, ratios - 1 - log_ratios, outside], 1)
    return (losses * shares).sum(), (statistics * shares[:, None]).sum(2)
