"""From a rollout to each member's PPO update."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import PPOConfig
from evopuffer.config.values import schedule_ends
from evopuffer.engines.protocol import Batch, Samples, Settings, Update
from evopuffer.policy.member import Genes
from evopuffer.policy.network import Floats
from evopuffer.policy.normalizer import scaled_rewards
from evopuffer.rollout import returns
from evopuffer.sources.batch import CHOSEN, IDLE
from evopuffer.training.cohort import Cohort
from evopuffer.training.collection import Collector
from evopuffer.training.minibatches import shuffled_minibatches


def settings_at(genes: Genes, ppo: PPOConfig, share_spent: float) -> Settings:
    """What a member trains with once that share of the budget is spent."""

    def decay(schedule: float | tuple[float, float]) -> float:
        start, end = schedule_ends(schedule)
        return 1 + (end / start - 1) * share_spent

    value_clip = ppo.value_clip_range
    return Settings(
        learning_rate=genes["learning_rate"] * decay(ppo.learning_rate),
        clip_range=genes["clip_range"] * decay(ppo.clip_range),
        value_clip_range=schedule_ends(value_clip)[0] * decay(value_clip) if value_clip else math.inf,
        entropy_coef=float(genes["entropy_coef"]),
        value_coef=float(genes["value_coef"]),
        max_grad_norm=ppo.max_grad_norm or math.inf,
        target_kl=ppo.target_kl or math.inf,
    )


def learn(
    cohort: Cohort, collector: Collector, settings: Sequence[Settings], rngs: Sequence[np.random.Generator]
) -> list[Update]:
    batches: list[Batch | None] = []
    # A diverging member may overflow here. Its update finds that out, and nothing else is touched by it.
    with np.errstate(all="ignore"):
        for p, samples in enumerate(_samples(cohort, collector)):
            genes = cohort.members[p].genes
            counts = len(samples.features), int(genes["epochs"]), int(genes["minibatch_size"])
            learns = len(samples.features) and not cohort.diverged[p]
            batches.append(Batch(samples, *shuffled_minibatches(*counts, rngs[p]), settings[p]) if learns else None)
    updates = cohort.engine.update(batches)
    cohort.diverged = [was or update.diverged for was, update in zip(cohort.diverged, updates, strict=True)]
    # Only now, so that the update saw every observation as the policy did when it acted.
    cohort.observe([collector.observations_of(p) for p in range(len(cohort))])
    return updates


def _samples(cohort: Cohort, collector: Collector) -> list[Samples]:
    rollout, envs = collector.rollout, collector.grid.rows.shape[1]
    steps, cuts = rollout.horizon * envs, rollout.truncations()
    own_cuts = [cuts.rows // envs == p for p in range(len(cohort))]

    # Each member's observations in the order [T + 1, N], and after them its truncated episodes' last ones.
    seen = cohort.features(collector.observation_map, rollout.observations.reshape(-1, cuts.observations.shape[1]))
    features = [
        np.concatenate([seen[p], cohort.scalers[p](cuts.observations[own])]) if own.any() else seen[p]
        for p, own in enumerate(own_cuts)
    ]
    samples = []
    for p, (all_values, own) in enumerate(zip(cohort.engine.values(features), own_cuts, strict=True)):
        genes, columns = cohort.members[p].genes, collector.columns(p)
        values, ended, kinds = all_values[:steps], _own(rollout.ended, columns), _own(rollout.kinds[:-1], columns)
        next_values = np.where(rollout.terminated[:, columns], 0, all_values[envs : steps + envs].reshape(-1, envs))
        next_values[cuts.times[own], cuts.rows[own] % envs] = all_values[steps + envs :]
        rewards = _rewards(cohort, p, _own(rollout.rewards, columns), ended, kinds, collector.discounted_returns[p])
        decays = float(genes["gamma"]), float(genes["gae_lambda"])
        advantages = returns.advantages(rewards, values.reshape(-1, envs), next_values, ended, kinds, *decays).ravel()
        chosen, real = kinds.ravel() == CHOSEN, kinds.ravel() < IDLE
        every_step = Samples(
            seen[p, :steps],
            _own(rollout.actions, columns).reshape(steps, -1),
            _own(rollout.masks[:-1], columns).reshape(steps, rollout.masks.shape[2]),
            chosen,
            _own(rollout.log_probs, columns).ravel(),
            values,
            _standardized(advantages, chosen),
            values + advantages,
        )
        samples.append(every_step if real.all() else Samples._make(field[real] for field in every_step))
    return samples


def _rewards(
    cohort: Cohort,
    p: int,
    given: NDArray[np.float64],
    ended: NDArray[np.bool_],
    kinds: NDArray[np.uint8],
    carried: NDArray[np.float64],
) -> NDArray[np.float64]:
    """The rewards that member p learns from. Its reward normalizer takes in this rollout first."""
    if (moments := cohort.return_moments[p]) is None:
        return given
    discounted = returns.running_returns(given, ended, kinds, float(cohort.members[p].genes["gamma"]), carried)
    cohort.return_moments[p] = moments = moments.including(discounted[kinds < IDLE][:, None])
    return scaled_rewards(given, moments)


def _standardized(advantages: Floats, chosen: NDArray[np.bool_]) -> Floats:
    """Over the whole rollout, so that the size of a minibatch does not change what is optimized."""
    own = advantages[chosen]
    return (advantages - own.mean()) / (own.std() + 1e-8) if len(own) else advantages


def _own(array: NDArray[Any], columns: slice) -> NDArray[Any]:
    return np.ascontiguousarray(array[:, columns])
