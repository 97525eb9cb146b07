"""From a rollout to each member's PPO update."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evopuffer.config.schema import PPOConfig
from evopuffer.config.values import schedule_ends
from evopuffer.engines.protocol import Batch, Context, Samples, Settings, Update
from evopuffer.policy.member import Genes
from evopuffer.policy.network import Floats
from evopuffer.policy.normalizer import scaled_rewards
from evopuffer.rollout import returns
from evopuffer.sources.batch import CHOSEN, IDLE
from evopuffer.training.cohort import Cohort
from evopuffer.training.collection import Collector
from evopuffer.training.minibatches import shuffled_minibatches
from evopuffer.training.valuation import Values, rollout_values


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
    cohort: Cohort,
    collector: Collector,
    settings: Sequence[Settings],
    rngs: Sequence[np.random.Generator],
    sequence: int,
) -> list[Update]:
    """`sequence` is `ppo.sequence_length`."""
    rollout = collector.rollout
    sequence = sequence if cohort.trunk and cohort.trunk.lstm else 1
    raw = rollout.observations.reshape(collector.observation_map.size, rollout.observations.shape[2])
    batches: list[Batch | None] = []
    # A diverging member may overflow here. Its update finds that out, and nothing else is touched by it.
    with np.errstate(all="ignore"):
        features = cohort.features(collector.observation_map, raw)
        for p, values in enumerate(rollout_values(cohort, collector, features)):
            samples = _every_step(cohort, collector, p, features[p], values)
            batches.append(_batch(cohort, collector, p, samples, settings[p], rngs[p], sequence))
    updates = cohort.engine.update(batches)
    cohort.diverged = [was or update.diverged for was, update in zip(cohort.diverged, updates, strict=True)]
    # Only now, so that the update saw every observation as the policy did when it acted.
    cohort.observe([collector.observations_of(p) for p in range(len(cohort))])
    return updates


def _batch(
    cohort: Cohort,
    collector: Collector,
    p: int,
    samples: Samples,
    settings: Settings,
    rng: np.random.Generator,
    sequence: int,
) -> Batch | None:
    kept, genes = _learned_steps(collector, p, by_env=sequence > 1), cohort.members[p].genes
    if not len(kept) or cohort.diverged[p]:
        return None
    if len(kept) < len(samples.features) or sequence > 1:
        samples = Samples._make(field[kept] for field in samples)
    order = shuffled_minibatches(len(kept), int(genes["epochs"]), int(genes["minibatch_size"]), rng, sequence)
    return Batch(samples, *order, settings, _context(collector, p, kept, sequence) if cohort.trunk else None)


def _every_step(cohort: Cohort, collector: Collector, p: int, features: Floats, values: Values) -> Samples:
    """In the order [T, N], with the steps that were none."""
    rollout, genes, columns, steps = collector.rollout, cohort.members[p].genes, collector.columns(p), values.now.size
    ended, kinds = _own(rollout.ended, columns), _own(rollout.kinds[:-1], columns)
    rewards = _rewards(cohort, p, _own(rollout.rewards, columns), ended, kinds, collector.discounted_returns[p])
    decays = float(genes["gamma"]), float(genes["gae_lambda"])
    advantages, chosen = returns.advantages(rewards, *values, ended, kinds, *decays).ravel(), kinds.ravel() == CHOSEN
    return Samples(
        features[:steps],
        _own(rollout.actions, columns).reshape(steps, -1),
        _own(rollout.masks[:-1], columns).reshape(steps, rollout.masks.shape[2]),
        chosen,
        _own(rollout.log_probs, columns).ravel(),
        values.now.ravel(),
        _standardized(advantages, chosen),
        values.now.ravel() + advantages,
    )


def _learned_steps(collector: Collector, p: int, by_env: bool) -> NDArray[np.int64]:
    """Places in [T, N]. For an LSTM, each env's steps follow one another."""
    real = collector.real_steps(p)
    grid = np.arange(len(real)).reshape(collector.rollout.horizon, -1)
    places = (grid.T if by_env else grid).ravel()
    return places[real[places]]


def _context(collector: Collector, p: int, kept: NDArray[np.int64], sequence: int) -> Context:
    rollout, (times, envs) = collector.rollout, np.divmod(kept, collector.grid.rows.shape[1])
    rows = collector.grid.rows[p, envs]
    planes = rollout.planes[times, rows]
    restarts = (times == 0) | rollout.breaks(slice(None), slice(None))[times - 1, rows]
    return Context(lambda chosen: rollout.frames.read(planes[chosen]), rollout.memory[times, rows], restarts, sequence)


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
