"""Adam on [P, size] tensors, where each member has its own rate and steps only when told to."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.engines.protocol import ADAM_EPSILON, BETA_1, BETA_2, bias_correction
from evopuffer.engines.stacked.link import Link


class StackedAdam:
    def __init__(self, first: Tensor, second: Tensor, steps: NDArray[np.int64], link: Link) -> None:
        self.first, self.second = first, second
        corrections = link.to_device(bias_correction(BETA_1, steps), bias_correction(BETA_2, steps))
        self._first_correction, self._second_correction = corrections
        self._ones, self._scratch = torch.ones_like(first), torch.empty_like(first)

    def step(self, weights: Tensor, gradient: Tensor, learning_rate: Tensor, stepping: Tensor) -> None:
        """`learning_rate` and `stepping` are [P, 1]. `gradient` must be finite, even where it is unused."""
        blend_1, blend_2 = stepping * (1 - BETA_1), stepping * (1 - BETA_2)
        self.first.lerp_(gradient, blend_1)
        self.second.lerp_(torch.square(gradient, out=self._scratch), blend_2)
        self._first_correction.lerp_(self._ones, blend_1)
        self._second_correction.lerp_(self._ones, blend_2)
        spread = torch.div(self.second, self._second_correction, out=self._scratch).sqrt_().add_(ADAM_EPSILON)
        weights.addcmul_(
            torch.div(self.first, spread.mul_(self._first_correction), out=spread), -learning_rate * stepping
        )
