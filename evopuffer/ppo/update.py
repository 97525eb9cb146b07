"""One PPO update for each member: compute its samples, shuffle them into minibatches, and hand them to the engine.

The critic goes first. It is fitted to the samples by itself, and the advantages are then computed again, so that the
actor does not follow the errors of a critic that has not yet seen the newest states.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from evopuffer.config.ppo import PPOConfig
from evopuffer.networks.normalizer import reward_scale
from evopuffer.ppo.advantages import Experience, running_returns, to_samples, values_from_acting
from evopuffer.ppo.batches import (
    explained_variance,
    moments_of,
    selected,
    shuffled_minibatches,
    standardize_advantages,
)
from evopuffer.ppo.exploration import next_noise_correlation
from evopuffer.ppo.frames import FrameStore
from evopuffer.ppo.objective import NO_UPDATE, Batch, Indices, TrunkInputs, Update, settings_at
from evopuffer.ppo.off_policy import off_policy_experience, with_present_values
from evopuffer.ppo.policy import BatchedPolicy
from evopuffer.ppo.rollout import Rollout, Trajectory


def update(
    policy: BatchedPolicy,
    rollout: Rollout,
    configs: Sequence[PPOConfig | None],
    progress: float,
    rngs: Sequence[np.random.Generator],
    shared: Sequence[Trajectory] = (),
    pooled: Sequence[Trajectory] = (),
    freezes_actors: bool = False,
) -> list[Update]:
    """Train each member on the rollout, its earlier rollouts, and `shared[p]` if given.

    `pooled[p]`, if given, holds the steps of several members, and takes the place of the member's own in everything.
    A member whose config is None is skipped. `progress` runs from 0 to 1 through the schedules.
    With `freezes_actors`, the critics get the actors' epochs too, and the observation normalizers stay as they are.
    """

    def train(positions: list[int]) -> dict[int, Update]:
        trajectories = {p: pooled[p] if pooled else rollout.trajectory(p) for p in positions}
        others = {p: [*pooled[p : p + 1], *shared[p : p + 1]] for p in positions}
        # A diverging member may overflow here. Its update finds that out, and no other member is affected.
        with np.errstate(all="ignore"):
            group = _GroupUpdate(policy, rollout, {p: due[p] for p in positions}, trajectories, progress, rngs)
            return group.run(others, bool(pooled), freezes_actors)

    due = {p: config for p, config in enumerate(configs) if config}
    costs = {p: config.passes(policy.spec.is_mlp) for p, config in due.items()}
    by_group = policy.engine.in_groups(train, costs) if due else []
    updates = {p: update for group in by_group for p, update in group.items()}
    policy.refresh_scalers()
    return [updates.get(p, NO_UPDATE) for p in range(len(policy))]


@dataclass(frozen=True)
class _GroupUpdate:
    """The update of some members. It touches nothing of the others', which may be updated on other threads."""

    policy: BatchedPolicy
    rollout: Rollout
    configs: Mapping[int, PPOConfig]
    trajectories: Mapping[int, Trajectory]
    progress: float
    rngs: Sequence[np.random.Generator]

    def run(self, others: Mapping[int, list[Trajectory]], is_pooled: bool, freezes_actors: bool) -> dict[int, Update]:
        policy, rollout, configs, trajectories = self.policy, self.rollout, self.configs, self.trajectories
        is_mlp, frames, explained = policy.spec.is_mlp, rollout.frames, {}
        # Earlier rollouts have another length if a program has changed the member's horizon since.
        earlier = {p: [old for old in rollout.earlier[p] if len(old.rewards) == rollout.horizon] for p in configs}
        given = {p: parts for p in configs if (parts := others[p] + earlier[p])}
        scales = {p: _update_reward_scale(policy, rollout, p, trajectories[p], config) for p, config in configs.items()}
        sources = [] if is_pooled else [_new_experience(policy, rollout, trajectories)]
        sources += [off_policy_experience(policy, frames, given, self.rngs)] if given else []

        def trained(
            train: Callable[[list[Batch | None]], list[Update]], epochs: Mapping[int, int]
        ) -> dict[int, Update]:
            batches: list[Batch | None] = [None] * len(policy)
            for p, count in epochs.items():
                if trajectories[p].is_real.any() and not policy.diverged[p]:
                    parts = [source[p] for source in sources if p in source]
                    batches[p] = batch = _batch(
                        policy, frames, parts, scales[p], configs[p], count, self.progress, self.rngs[p]
                    )
                    if p not in explained:
                        explained[p] = explained_variance(batch.samples)
            updates = train(batches)
            for p in epochs:
                policy.diverged[p] |= updates[p].diverged
            return {p: updates[p] for p in epochs}

        if critic_epochs := {p: count for p, config in configs.items() if (count := config.critic_epochs_for(is_mlp))}:
            trained(policy.engine.fit_critics, critic_epochs)
            for source in sources:
                if stale := {p: source[p] for p in critic_epochs if p in source}:
                    source.update(with_present_values(policy, frames, stale))
        train = policy.engine.fit_critics if freezes_actors else policy.engine.update
        updates = trained(train, {p: config.epochs for p, config in configs.items()})

        for p, config in configs.items():
            policy.explained_variances[p].add(explained.get(p, math.nan))
            rollout.earlier[p] = [trajectories[p], *earlier[p]][: config.reused_rollouts(is_mlp)]
            rollout.noise_correlations[p] = next_noise_correlation(trajectories[p], config, self.progress)
            if freezes_actors:
                # The actors were not run, so their entropy and KL would be logged as 0.
                updates[p] = replace(NO_UPDATE, diverged=updates[p].diverged)
            else:
                # The normalizers change only now, so the update saw every observation as the policy did when it acted.
                policy.add_observations(p, trajectories[p].observations[:-1], trajectories[p].is_real)
        return updates


def _new_experience(
    policy: BatchedPolicy, rollout: Rollout, trajectories: Mapping[int, Trajectory]
) -> dict[int, Experience]:
    features = {p: policy.normalize(p, trajectory.all_observations()) for p, trajectory in trajectories.items()}
    values = policy.engine.values(features) if policy.spec.is_mlp else values_from_acting(policy, rollout, features)
    return {
        p: Experience(trajectory, features[p], values[p], np.ones_like(trajectory.log_probs), trajectory.is_real)
        for p, trajectory in trajectories.items()
    }


def _update_reward_scale(
    policy: BatchedPolicy, rollout: Rollout, p: int, trajectory: Trajectory, config: PPOConfig
) -> float:
    """Add the new steps to a member's return normalizer, and return its scale, which is 1 if it is switched off."""
    if not (moments := policy.return_moments[p]):
        return 1.0
    rewards = policy.return_rules.rewards(trajectory.rewards, trajectory.ended)
    carried = rollout.discounted_returns.setdefault(p, np.zeros(trajectory.rewards.shape[1]))
    returns = running_returns(rewards, trajectory.ended, trajectory.kinds[:-1], float(config.gamma), carried)
    is_real = trajectory.is_real
    moments = moments.joined(moments_of(returns, is_real))
    scale = reward_scale(moments_of(rewards, is_real).mean.item(), moments)
    policy.return_moments[p] = replace(moments, reward_scale=scale)
    return scale


def _batch(
    policy: BatchedPolicy,
    frames: FrameStore,
    parts: Sequence[Experience],
    scale: float,
    config: PPOConfig,
    epochs: int,
    progress: float,
    rng: np.random.Generator,
) -> Batch:
    length = config.sequence_length if policy.spec.is_recurrent else 1
    kept = [part.trajectory.is_real if policy.spec.is_recurrent else part.accepted for part in parts]
    # These are the times and columns of the kept steps. For an LSTM, each env's steps follow one another.
    places = [is_kept.T.nonzero()[::-1] if length > 1 else is_kept.nonzero() for is_kept in kept]
    indices = [times * is_kept.shape[1] + columns for is_kept, (times, columns) in zip(kept, places, strict=True)]
    samples = selected([to_samples(part, policy.return_rules, scale, config) for part in parts], indices)
    largest_reward = policy.return_rules.rewards.limits.largest / scale
    settings = standardize_advantages(samples, settings_at(config, progress), largest_reward)
    order = shuffled_minibatches(len(samples.features), epochs, config.minibatch_size, rng, length)
    trunk_inputs = None if policy.spec.is_mlp else _trunk_inputs(frames, parts, places, length)
    return Batch(samples, *order, settings, trunk_inputs)


def _trunk_inputs(
    frames: FrameStore, parts: Sequence[Experience], places: Sequence[tuple[Indices, ...]], sequence_length: int
) -> TrunkInputs:
    inputs = [
        (trajectory.planes[t, n], trajectory.recurrent_state[t, n], (t == 0) | trajectory.is_boundary[t - 1, n])
        for (trajectory, *_), (t, n) in zip(parts, places, strict=True)
    ]
    planes, states, restarts = map(np.concatenate, zip(*inputs, strict=True))
    return TrunkInputs(lambda indices: frames.decode(planes[indices]), states, restarts, sequence_length)
