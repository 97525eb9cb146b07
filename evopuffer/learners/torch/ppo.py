"""PPO's loss and Adam in PyTorch, for a stack of members. ppo/objective.py has the equations.

Tensors are [P, ..., B], for P members and B samples, and each hyperparameter is a [P, 1] column.
"""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.networks.spec import Floats
from evopuffer.ppo.objective import ADAM_EPSILON, BETA_1, BETA_2, Samples, bias_correction


def ppo_loss(
    log_probs: Tensor, entropies: Tensor, values: Tensor, samples: Samples, settings: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return each sample's loss, and its contribution to the first five STATISTICS."""
    # From a sample that is not chosen, only the critic learns.
    log_ratios = (log_probs - samples.log_probs) * samples.chosen
    entropies, advantages = entropies * samples.chosen, samples.advantages * samples.chosen

    ratios, clip = log_ratios.exp(), settings["clip_range"]
    policy_losses = -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)

    value_losses = value_loss(values, samples, settings)
    losses = policy_losses + settings["value_coef"] * value_losses - settings["entropy_coef"] * entropies
    with torch.no_grad():
        approx_kl, is_clipped = ratios - 1 - log_ratios, (ratios - 1).abs() > clip
        return losses, torch.stack([policy_losses, value_losses, entropies, approx_kl, is_clipped], 1)


def value_loss(values: Tensor, samples: Samples, settings: Mapping[str, Tensor]) -> Tensor:
    limit = settings["value_clip_range"]
    clipped_values = values.clamp(samples.values - limit, samples.values + limit)
    return 0.5 * torch.maximum((values - samples.returns).square(), (clipped_values - samples.returns).square())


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
