"""Another member's steps as samples of one's own.

With rho = min(1, pi_own / pi_lender), advantages are V-trace's, and a step is kept with probability rho. Keeping
steps does what weighting them would, and costs less. The ratio that PPO clips is then to the borrower's own policy
before the update, as for its own steps.
"""

from collections.abc import Sequence

import numpy as np

from evopuffer.config.ppo import PPOConfig
from evopuffer.engines.protocol import Samples
from evopuffer.policy.network import Floats
from evopuffer.policy.normalizer import scaled_rewards
from evopuffer.rollout import acting, returns
from evopuffer.rollout.trail import Trail
from evopuffer.sources.batch import CHOSEN, DICTATED
from evopuffer.training.cohort import Cohort


def borrowed_samples(
    cohort: Cohort, trails: Sequence[Trail], ppos: Sequence[PPOConfig | None], rngs: Sequence[np.random.Generator]
) -> list[Samples | None]:
    """For each member that has settings. The advantages are not yet standardized."""
    raw = np.concatenate([trail.observations.reshape(trail.kinds.size, -1) for trail in trails])
    features = cohort.features(np.arange(len(raw)).reshape(len(trails), -1), raw)
    outputs = cohort.engine.infer(features)
    values = cohort.engine.values(
        [np.vstack([features[p], cohort.scalers[p](trail.cut_observations)]) for p, trail in enumerate(trails)]
    )
    return [
        _samples(cohort, p, trails[p], features[p], outputs[p], values[p], ppo, rngs[p]) if ppo else None
        for p, ppo in enumerate(ppos)
    ]


def _samples(
    cohort: Cohort,
    p: int,
    trail: Trail,
    features: Floats,
    outputs: Floats,
    values: Floats,
    ppo: PPOConfig,
    rng: np.random.Generator,
) -> Samples:
    steps, kinds, head = trail.rewards.size, trail.kinds[:-1], cohort.head
    actions, masks = trail.actions.reshape(steps, -1), trail.masks[:-1].reshape(steps, trail.masks.shape[2])
    log_probs = acting.log_probabilities(outputs[:steps], head.starts, head.is_squashed, masks, actions)
    # A lender that has diverged gives NaN, and none of its steps are kept.
    ratios = np.nan_to_num(np.exp(np.minimum(log_probs.reshape(kinds.shape) - trail.log_probs, 0)))
    ratios = np.where(kinds == CHOSEN, ratios, kinds == DICTATED)

    grid = values[: trail.kinds.size].reshape(trail.kinds.shape)
    next_values = np.where(trail.terminated, 0, grid[1:])
    next_values[trail.cut_times, trail.cut_columns] = values[trail.kinds.size :]
    moments = cohort.return_moments[p]
    rewards = trail.rewards if moments is None else scaled_rewards(trail.rewards, moments)
    decays = ppo.gamma, ppo.gae_lambda
    advantages = returns.advantages(rewards, grid[:-1], next_values, trail.ended, kinds, *decays, ratios).ravel()

    now, kept = grid[:-1].ravel(), rng.random(steps) < ratios.ravel()
    every = Samples(
        features[:steps], actions, masks, kinds.ravel() == CHOSEN, log_probs, now, advantages, now + advantages
    )
    return Samples._make(field[kept] for field in every)
