"""Adds a loss term to PPO's: that of `train.extra_loss`, or that of cloning. docs/learner.md has the fields."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evopuffer.envs.failures import cause_of
from evopuffer.errors import EvopufferError
from evopuffer.learners.torch.network import StackedNetwork
from evopuffer.ppo.objective import Samples


class Minibatch(NamedTuple):
    """One member's samples, with the batch axis first."""

    observations: Tensor
    actions: Tensor
    advantages: Tensor
    returns: Tensor
    outputs: Tensor
    log_probs: Tensor
    values: Tensor
    weights: Mapping[str, Tensor]
    actor: Callable[[Tensor], Tensor]


ExtraLoss = Callable[[Minibatch], Any]


def extra_losses(
    loss: ExtraLoss,
    network: StackedNetwork,
    tensors: Mapping[str, Tensor],
    samples: Samples,
    results: tuple[Tensor, Tensor, Tensor],
) -> Tensor:
    """Return the term for each sample, as [P, B]. `results` are the actors' outputs, log-probabilities and values."""
    spec, (outputs, log_probs, values) = network.spec, results

    def of_member(p: int) -> Tensor:
        def actor(observations: Tensor) -> Tensor:
            if not spec.is_mlp:
                raise ValueError("batch.actor is only for networks with no CNN, LSTM, encoder or shared trunk")
            return network.mlp(tensors, "actor", observations.T.expand(len(values), -1, -1))[p].T

        given = (
            samples.features[p, spec.critic_only_inputs :].T,
            samples.actions[p].T,
            samples.advantages[p],
            samples.returns[p],
        )
        weights = {name: tensor[p] for name, tensor in tensors.items()}
        try:
            term = loss(Minibatch(*given, outputs[p].T, log_probs[p], values[p], weights, actor))
        except Exception as error:
            raise EvopufferError(f"train.extra_loss failed: {cause_of(error)}") from error
        if not isinstance(term, Tensor) or term.shape not in ((), values[p].shape):
            gave = f"shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
            raise EvopufferError(f"train.extra_loss should give a tensor of shape () or (batch,), and gave {gave}")
        if not term.requires_grad:
            raise EvopufferError("train.extra_loss gave a tensor with no gradient, which would change nothing")
        return term.expand_as(values[p])

    return torch.stack([of_member(p) for p in range(len(values))])
