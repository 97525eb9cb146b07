"""From a trajectory and its values to PPO's samples: reward scaling, bootstrapping and advantages."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import CHOSEN, DROPPED, IDLE
from evopuffer.jit import kernel
from evopuffer.networks.forward import Inputs
from evopuffer.networks.spec import Floats
from evopuffer.ppo.objective import Samples
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.rollout import Rollout, Trajectory


class Experience(NamedTuple):
    """A trajectory as one member sees it. `features` and `values` belong to `trajectory.all_observations()`."""

    trajectory: Trajectory
    features: Floats
    values: Floats
    ratios: Floats
    """The importance ratio of each step, which is 1 for those that the member has just taken."""
    accepted: NDArray[np.bool_]
    """The steps that the member learns from."""


def to_samples(experience: Experience, rules: ReturnRules, reward_scale: float, config: PPOConfig) -> Samples:
    """Return a sample for each step, in [T, N] order, padding included. The advantages are not yet standardized."""
    trajectory, features, values, ratios, accepted = experience
    steps, kinds = trajectory.rewards.size, trajectory.kinds[:-1]
    step_values = values[: trajectory.kinds.size].reshape(trajectory.kinds.shape)
    # A terminal state is worth 0. A truncated episode bootstraps from its final observation, not from the next reset.
    next_values = np.where(trajectory.ended, 0, step_values[1:])
    if rules.bootstraps_truncation:
        next_values[trajectory.truncation_times, trajectory.truncation_columns] = values[trajectory.kinds.size :]
    rewards = rules.rewards(trajectory.rewards, trajectory.ended) / reward_scale
    decays = float(config.gamma), float(config.gae_lambda)
    advantages = compute_gae(rewards, step_values[:-1], next_values, trajectory.ended, kinds, *decays, ratios).ravel()
    # An LSTM needs whole sequences, so a rejected step stays, with no policy loss and its old value as the target.
    advantages = np.where(accepted.ravel(), advantages, 0)
    return Samples(
        features=features[:steps],
        actions=trajectory.actions.reshape(steps, -1),
        masks=trajectory.masks[:-1].reshape(steps, trajectory.masks.shape[2]),
        chosen=((kinds == CHOSEN) & accepted).ravel(),
        log_probs=trajectory.log_probs.ravel(),
        values=values[:steps],
        advantages=advantages,
        returns=values[:steps] + advantages,
    )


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
    """Compute generalized advantage estimates (Schulman et al., 2016, equation 16). All arrays are [T, N].

        A[t] = r[t] + gamma * V'[t] - V[t] + gamma * lambda * ratio[t + 1] * A[t + 1]

    The trace is cut where an episode ends. Ratios below 1 make this V-trace (Espeholt et al., 2018). Padding gets 0.
    """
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
def running_returns(
    rewards: NDArray[np.float64],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    gamma: float,
    carried: NDArray[np.float64],
) -> NDArray[np.float64]:
    """Compute R[t] = r[t] + gamma * R[t - 1], whose deviation scales the rewards. `carried` is updated in place."""
    returns = np.zeros(rewards.shape)
    for t in range(len(rewards)):
        for n in range(len(carried)):
            if kinds[t, n] < IDLE:
                returns[t, n] = rewards[t, n] + gamma * carried[n]
                carried[n] = 0.0 if ended[t, n] else returns[t, n]
            elif kinds[t, n] == DROPPED:
                carried[n] = 0.0
    return returns


def values_from_acting(policy: BatchedPolicy, rollout: Rollout, positions: Collection[int]) -> dict[int, Floats]:
    """Return some members' values, for networks with a trunk, whose critics already ran as they acted.

    A trunk is expensive, so it runs again only where nobody acted: where each env stopped, and at the truncations.
    """
    inputs, stops, width = {}, {}, rollout.width
    for p in positions:
        columns, finals = np.arange(p * width, (p + 1) * width), rollout.truncations_of(p)
        stops[p] = rollout.lengths[columns], columns
        observations, planes, recurrent_state = (
            np.vstack([getattr(rollout, name)[stops[p]], getattr(finals, name)])
            for name in ("observations", "planes", "recurrent_state")
        )
        inputs[p] = Inputs(observations, rollout.frames.read(planes), recurrent_state)
    values = {}
    for p, (_, last_values, _) in policy.infer_each(inputs).items():
        rollout.values[stops[p]] = last_values[:width]
        values[p] = np.append(rollout.values[:, rollout.columns_of(p)], last_values[width:])
    return values
