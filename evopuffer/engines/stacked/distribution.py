"""A Head's log-probabilities and entropies in PyTorch. Tensors are [P, ..., B]."""

import numpy as np
import torch
from torch import Tensor

from evopuffer.engines.protocol import RULED_OUT
from evopuffer.rollout.acting import HALF_LOG_TWO_PI, LOG_FOUR
from evopuffer.spaces.head import Head


class Distribution:
    def __init__(self, head: Head, device: torch.device) -> None:
        self.head = head
        # The categoricals side by side as [parts, widest], so that any number of them take one softmax.
        places = head.starts[:-1, None] + np.arange(max(head.choices, default=0))
        is_padding = places >= head.starts[1:, None]
        self._places = torch.tensor(np.where(is_padding, 0, places), device=device) if is_padding.any() else None
        self._is_padding = torch.tensor(is_padding[..., None], device=device)
        self._squashed = torch.tensor(head.squashed, device=device)

    def measure(self, outputs: Tensor, log_std: Tensor | None, actions: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        head, parts = self.head, len(self.head.choices)
        if log_std is None:
            return self._categorical(outputs, actions, masks)
        gaussian = self._gaussian(outputs[:, head.logits :], log_std, actions[:, parts:])
        if not parts:
            return gaussian
        categorical = self._categorical(outputs[:, : head.logits], actions[:, :parts], masks)
        return categorical[0] + gaussian[0], categorical[1] + gaussian[1]

    def _categorical(self, logits: Tensor, actions: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        if masks.shape[1]:
            logits = logits.masked_fill(masks == 0, RULED_OUT)
        if self._places is None:
            logits = logits.unflatten(1, self._is_padding.shape[:2])
        else:
            logits = logits[:, self._places].masked_fill(self._is_padding, RULED_OUT)
        log_probs = logits.log_softmax(2)
        chosen = log_probs.gather(2, actions.long()[:, :, None])
        return chosen.sum((1, 2)), -(log_probs.exp() * log_probs).sum((1, 2))

    def _gaussian(self, means: Tensor, log_std: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        normalizer = (log_std + HALF_LOG_TWO_PI).sum(1)
        z = (actions - means) * (-log_std).exp()
        log_probs = -0.5 * z.square().sum(1) - normalizer
        entropies = (normalizer + 0.5 * means.shape[1]).expand_as(log_probs)
        if self.head.squashed:
            log_probs = log_probs - _log_tanh_slope(actions[:, self._squashed])
            entropies = entropies + _log_tanh_slope((means + log_std.exp() * z.detach())[:, self._squashed])
        return log_probs, entropies


def _log_tanh_slope(x: Tensor) -> Tensor:
    return (LOG_FOUR - 2 * x - 2 * torch.nn.functional.softplus(-2 * x)).sum(1)
