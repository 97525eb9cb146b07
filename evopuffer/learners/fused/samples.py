"""From a trajectory and a member's outputs to a batch, as learners/torch/samples.py does it in PyTorch.

The loops are compiled, since members are updated on threads, and NumPy's many small calls would wait for the GIL.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import CHOSEN, FORCED, IDLE
from evopuffer.envs.spaces.actions import Head
from evopuffer.jit import kernel
from evopuffer.networks.spec import Floats
from evopuffer.ppo.batches import advantage_scale, moments_of
from evopuffer.ppo.objective import HALF_LOG_TWO_PI, Indices, Samples, Settings, log_tanh_derivative
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.rollout import Trajectory


class Experience(NamedTuple):
    """A trajectory as one member sees it. `features` and `values` end with those of its final observations."""

    trajectory: Trajectory
    features: Floats
    values: Floats
    ratios: Floats
    accepted: NDArray[np.bool_]
    magnet_log_probs: Floats | None = None


def to_samples(
    experience: Experience, indices: Indices, rules: ReturnRules, reward_scale: float, config: PPOConfig
) -> Samples:
    """Return the samples of the steps at `indices`, which count time * N + column, before they are standardized."""
    trajectory, features, values, ratios, accepted, _ = experience
    steps, kinds = trajectory.rewards.size, trajectory.kinds[:-1]
    step_values = values[: trajectory.kinds.size].reshape(trajectory.kinds.shape)
    next_values = np.where(trajectory.ended, 0, step_values[1:])
    if rules.bootstraps_truncation:
        next_values[trajectory.truncation_times, trajectory.truncation_columns] = values[trajectory.kinds.size :]
    rewards = rules.rewards(trajectory.rewards, trajectory.ended) / reward_scale
    decays = float(config.gamma), float(config.gae_lambda)
    advantages = compute_gae(rewards, step_values[:-1], next_values, trajectory.ended, kinds, *decays, ratios).ravel()
    advantages = np.where(accepted.ravel(), advantages, 0)
    every_step = Samples(
        features=features[:steps],
        actions=trajectory.actions.reshape(steps, -1),
        masks=trajectory.masks[:-1].reshape(steps, trajectory.masks.shape[2]),
        chosen=((kinds == CHOSEN) & accepted).ravel(),
        log_probs=trajectory.log_probs.ravel(),
        values=values[:steps],
        advantages=advantages,
        returns=values[:steps] + advantages,
    )
    samples = Samples._make(np.empty((len(indices), *field.shape[1:]), field.dtype) for field in every_step)
    _copy_samples(every_step, indices, samples)
    return samples


def standardize_advantages(samples: Samples, settings: Settings, largest_reward: float) -> Settings:
    """Standardize in place, and return the settings that suit the advantages' new scale."""
    moments = moments_of(samples.advantages, samples.chosen)
    if moments.count < 2:
        return settings
    scale, settings = advantage_scale(moments.variance.item() ** 0.5, moments.count, largest_reward, settings)
    advantages = samples.advantages
    advantages -= moments.mean.item()
    advantages /= scale
    return settings


def explained_variance(samples: Samples) -> float:
    """Return the fraction of the variance of the returns that the values account for, or NaN if there is none."""
    # In an LSTM's batch, a rejected step has its own value as its return, and would count as a perfect prediction.
    is_counted = samples.chosen | (samples.returns != samples.values)
    total = moments_of(samples.returns, is_counted).variance.item()
    left = moments_of(samples.returns - samples.values, is_counted).variance.item()
    return 1 - left / total if total else np.nan


def importance_ratios(head: Head, outputs: Floats, trajectory: Trajectory) -> tuple[Floats, Floats]:
    """Return the log-probabilities of the steps under the actor that gave `outputs`, and their clipped ratios."""
    steps, kinds = trajectory.rewards.size, trajectory.kinds[:-1]
    actions, masks = (
        trajectory.actions.reshape(steps, -1),
        trajectory.masks[:-1].reshape(steps, trajectory.masks.shape[2]),
    )
    log_probs = log_probabilities(outputs[:steps], head.starts, head.is_squashed, masks, actions).reshape(kinds.shape)
    # A log-probability that has overflowed gives NaN, and that step is not kept.
    ratios = np.nan_to_num(np.exp(np.minimum(log_probs - trajectory.log_probs, 0)))
    return log_probs, np.where(kinds == CHOSEN, ratios, kinds == FORCED)


@kernel
def log_probabilities(
    outputs: Floats,
    starts: NDArray[np.int64],
    is_squashed: NDArray[np.bool_],
    masks: NDArray[np.bool_],
    actions: Floats,
) -> Floats:
    """Return the log-probability of each given action, as `sample_actions` would have reported it."""
    result, parts, masked = np.empty(len(actions), np.float32), len(starts) - 1, masks.shape[1] > 0
    for n in range(len(actions)):
        log_prob = 0.0
        for part in range(parts):
            # The probability is computed as 1 / sum(exp(other - taken)), which overflows only toward 0.
            taken, total = outputs[n, starts[part] + int(actions[n, part])], 0.0
            for i in range(starts[part], starts[part + 1]):
                total += math.exp(np.float64(outputs[n, i]) - taken) if not masked or masks[n, i] else 0.0
            log_prob -= math.log(max(total, 1.0))
        for i in range(len(is_squashed)):
            mean, log_std = outputs[n, starts[-1] + i], outputs[n, starts[-1] + len(is_squashed) + i]
            z = (actions[n, parts + i] - mean) * math.exp(-log_std)
            log_prob -= 0.5 * z * z + log_std + HALF_LOG_TWO_PI
            if is_squashed[i]:
                log_prob -= log_tanh_derivative(actions[n, parts + i])
        result[n] = log_prob
    return result


@kernel
def compute_gae(
    rewards: NDArray[np.float64],
    values: Floats,
    next_values: Floats,
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    gamma: float,
    gae_lambda: float,
    ratios: Floats,
) -> Floats:
    """Return the advantages. All arrays are [T, N], and padding gets 0."""
    advantages = np.empty(rewards.shape, np.float32)
    trace = np.zeros(rewards.shape[1])
    for t in range(len(rewards) - 1, -1, -1):
        for n in range(len(trace)):
            td_error = rewards[t, n] + gamma * next_values[t, n] - values[t, n]
            trace[n] = td_error if ended[t, n] else td_error + gamma * gae_lambda * trace[n]
            if kinds[t, n] >= IDLE:
                trace[n] = 0.0
            advantages[t, n] = trace[n]
            trace[n] *= ratios[t, n]
    return advantages


@kernel
def _copy_samples(source: Samples, indices: Indices, target: Samples) -> None:
    for to in range(len(indices)):
        at = indices[to]
        for i in range(source.features.shape[1]):
            target.features[to, i] = source.features[at, i]
        for i in range(source.actions.shape[1]):
            target.actions[to, i] = source.actions[at, i]
        for i in range(source.masks.shape[1]):
            target.masks[to, i] = source.masks[at, i]
        target.chosen[to], target.log_probs[to] = source.chosen[at], source.log_probs[at]
        target.values[to], target.returns[to] = source.values[at], source.returns[at]
        target.advantages[to] = source.advantages[at]
