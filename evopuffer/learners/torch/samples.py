"""From a trajectory and a member's outputs to a batch: importance ratios, advantages and shuffled minibatches.

Tensors are [T, N], for the steps of a rollout and the columns that the member learns from.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import CHOSEN, FORCED, IDLE
from evopuffer.ppo.batches import advantage_scale, minibatch_bounds, shuffled_order
from evopuffer.ppo.objective import Array, Batch, Samples, Sequences, settings_at

# Up to this many random numbers are drawn on the host, as in the fused learner. More would keep a GPU waiting.
_MOST_HOST_DRAWS = 2**17


class Steps(NamedTuple):
    """The steps that a member is offered: the newest rollout of its island, and those that it reuses."""

    actions: Tensor
    masks: Tensor
    kinds: Tensor
    log_probs: Tensor
    """Those of the policy that took each step."""
    rewards: Tensor
    """These are centred, clipped and scaled."""
    ended: Tensor
    largest_reward: float
    """The size of the largest reward that the run has seen, on the same scale."""
    pixels_at: Callable[[Tensor, Tensor], Tensor]
    """This returns the images at some times and columns."""


class Estimates(NamedTuple):
    """What one member's networks make of the steps."""

    features: Tensor
    recurrent_state: Tensor
    log_probs: Tensor
    values: Tensor
    next_values: Tensor
    """A terminal state is worth 0. A truncated episode bootstraps from its final observation, not the next reset."""


class Experience:
    """The steps that one member learns from. It rejects some of those that another policy took."""

    def __init__(
        self,
        steps: Steps,
        estimates: Estimates,
        is_on_policy: bool,
        config: PPOConfig,
        progress: float,
        rng: np.random.Generator,
        magnet: Estimates | None = None,
    ) -> None:
        """`steps` may have fewer columns than `estimates`."""
        self._steps, self._config, self._settings, self._rng = steps, config, settings_at(config, progress), rng
        self._is_real = steps.kinds < IDLE
        self._log_probs = estimates.log_probs[:, : steps.kinds.shape[1]]
        self._magnet_log_probs = magnet.log_probs if magnet else None
        self.take_values(estimates)
        if is_on_policy:
            self._ratios, self._accepted = self._is_real.float(), self._is_real
        else:
            # A log-probability that has overflowed gives NaN, and that step is not kept.
            ratios = (self._log_probs - steps.log_probs).clamp_(max=0).exp_().nan_to_num_(0)
            self._ratios = torch.where(steps.kinds == CHOSEN, ratios, steps.kinds == FORCED)
            self._accepted = _uniform(ratios.shape, rng, ratios.device) < self._ratios
        self.kept_fraction = (self._accepted.sum() / self._is_real.sum()).item()
        self.explained_variance = math.nan
        """This is of the values from before any gradient step."""

    @property
    def has_diverged(self) -> bool:
        """An actor that gives only NaN is left with no samples, so no gradient would show it."""
        return not self.kept_fraction and bool(self._log_probs[self._is_real].isnan().all())

    def take_values(self, estimates: Estimates) -> None:
        self._estimates = Estimates._make(field[:, : self._steps.kinds.shape[1]] for field in estimates)

    def advantages(self) -> Tensor:
        """Compute generalized advantage estimates (Schulman et al., 2016, equation 16).

            A[t] = r[t] + gamma * V'[t] - V[t] + gamma * lambda * ratio[t + 1] * A[t + 1]

        The trace is cut where an episode ends. Ratios below 1 make this V-trace. Padding gets 0.
        """
        steps, estimates, gamma = self._steps, self._estimates, self._config.gamma
        td_errors = torch.where(self._is_real, steps.rewards + gamma * estimates.next_values - estimates.values, 0)
        next_ratios = torch.nn.functional.pad(self._ratios[1:], (0, 0, 0, 1))
        decays = gamma * self._config.gae_lambda * next_ratios * (self._is_real & ~steps.ended)
        advantages = [torch.zeros_like(td_errors[0])]
        for td_error, decay in zip(td_errors.unbind()[::-1], decays.unbind()[::-1], strict=True):
            advantages.append(torch.addcmul(td_error, decay, advantages[-1]))
        return torch.stack(advantages[:0:-1])

    def batch(self, epochs: int) -> Batch:
        """Select the accepted steps, standardize their advantages, and shuffle them for each epoch."""
        steps, estimates, settings = self._steps, self._estimates, self._settings
        sequences, length = None, 1
        if estimates.recurrent_state.numel():
            # An LSTM needs whole sequences, so a rejected step stays, with no policy loss and its value as the target.
            (columns, times), length = self._is_real.T.nonzero(as_tuple=True), self._config.sequence_length
            uses_stored = (times == 0) | (steps.ended | ~self._is_real)[times - 1, columns]
            sequences = Sequences(estimates.recurrent_state[times, columns], uses_stored, length)
        else:
            times, columns = self._accepted.nonzero(as_tuple=True)
        advantages = torch.where(self._accepted, self.advantages(), 0)
        every_step = Samples(
            features=estimates.features,
            actions=steps.actions,
            masks=steps.masks,
            chosen=(steps.kinds == CHOSEN) & self._accepted,
            log_probs=self._log_probs,
            values=estimates.values,
            advantages=advantages,
            returns=estimates.values + advantages,
        )
        samples = Samples._make(field[times, columns] for field in every_step)

        # The whole batch is standardized, so the objective does not depend on the minibatch size. A single advantage
        # is left as it is, since it would become 0.
        chosen = samples.advantages[samples.chosen]
        if len(chosen) > 1:
            deviation, mean = torch.std_mean(chosen, correction=0)
            scale, settings = advantage_scale(deviation.item(), len(chosen), steps.largest_reward, settings)
            samples.advantages.sub_(mean).div_(scale)
        if self._magnet_log_probs is not None:
            log_ratios = samples.log_probs - self._magnet_log_probs[times, columns]
            samples.advantages.sub_(settings.magnet_coef * torch.where(samples.chosen, log_ratios, 0))

        if math.isnan(self.explained_variance):
            self.explained_variance = _explained_variance(samples)
        order = _shuffled_order(len(times), epochs, self._rng, length, times.device)
        bounds = minibatch_bounds(len(times), epochs, self._config.minibatch_size, length)
        return Batch(samples, order, bounds, settings, sequences, lambda at: steps.pixels_at(times[at], columns[at]))


def _explained_variance(samples: Samples) -> float:
    """Return the fraction of the variance of the returns that the values account for, or NaN if there is none."""
    # In an LSTM's batch, a rejected step has its own value as its return, and would count as a perfect prediction.
    is_counted = samples.chosen | (samples.returns != samples.values)
    if not is_counted.any():
        return math.nan
    returns = samples.returns[is_counted]
    total, left = torch.stack([returns, returns - samples.values[is_counted]]).var(1, correction=0).tolist()
    return 1 - left / total if total else math.nan


def _uniform(shape: torch.Size, rng: np.random.Generator, device: torch.device) -> Tensor:
    if shape.numel() <= _MOST_HOST_DRAWS:
        return torch.from_numpy(rng.random(shape)).to(device)
    return torch.rand(shape, device=device, generator=_generator(rng, device))


def _shuffled_order(samples: int, epochs: int, rng: np.random.Generator, length: int, device: torch.device) -> Array:
    if samples * epochs <= _MOST_HOST_DRAWS:
        return shuffled_order(samples, epochs, rng, length)
    generator, sequences = _generator(rng, device), -(-samples // length)
    firsts = torch.cat([torch.randperm(sequences, device=device, generator=generator) for _ in range(epochs)]) * length
    return (firsts[:, None] + torch.arange(length, device=device)).flatten() % samples


def _generator(rng: np.random.Generator, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))
