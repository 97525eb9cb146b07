"""The fused learner: the fast path for MLPs and LSTMs on a CPU. ppo/learner.py lists the steps of an update.

All of a member's update is one job on a thread, so one member's NumPy runs beside another's kernel.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from evopuffer.envs.buffers import Rows
from evopuffer.learners.fused.networks import FusedNetworks
from evopuffer.learners.fused.samples import (
    Experience,
    explained_variance,
    importance_ratios,
    standardize_advantages,
    to_samples,
)
from evopuffer.learners.threads import Threads
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Model
from evopuffer.networks.spec import Floats, NetworkSpec
from evopuffer.ppo.batches import minibatch_bounds, shuffled_order
from evopuffer.ppo.learner import Learner, UpdateOptions
from evopuffer.ppo.normalizers import Normalizers, normalize_rows, observed_columns
from evopuffer.ppo.objective import Batch, Sequences, Update, settings_at
from evopuffer.ppo.rollout import Trajectory, side_by_side, with_newest


class FusedLearner(Learner):
    def __init__(self, spec: NetworkSpec, threads: Threads) -> None:
        self.spec, self.normalizers, self.rollouts = spec, Normalizers(), []
        self.networks, self._threads = FusedNetworks(spec, threads), threads

    def load(self, models: Sequence[Model]) -> None:
        self._loaded = [model.network for model in models]
        self.networks.load(self._loaded)
        self._magnets: FusedNetworks | None = None
        self.normalizers.load(models)
        self.diverged = [False] * len(models)

    def models(self) -> list[Model]:
        return self.normalizers.models(self.networks.unload())

    def infer(self, row_map: Rows, raw: Inputs) -> Floats:
        features = normalize_rows(row_map, raw.features, *self.normalizers.scaling)
        if self.spec.is_mlp:
            return self.networks.run("actor", slice(None), features)
        no_steps = np.zeros((len(row_map), 0, row_map.shape[1]), np.bool_)
        return self.networks.unroll(slice(None), features, raw.recurrent_state[row_map], no_steps)

    def update(self, trajectories: Sequence[Trajectory], options: UpdateOptions) -> list[Update]:
        reused = [config.reused_rollouts(self.spec.is_mlp) for config in options.configs]
        self.rollouts = with_newest(self.rollouts, side_by_side(trajectories), max(reused))
        if not self._magnets and any(config.magnet_coef for config in options.configs):
            self._magnets = FusedNetworks(self.spec, self._threads)
            self._magnets.load(self._loaded)

        def update_member(p: int) -> Update:
            rollouts = self.rollouts[: 1 + reused[p]]
            # A diverging member may overflow here. Its update finds that out, and no other member is affected.
            with np.errstate(all="ignore"):
                return self._update_member(p, rollouts, len(rollouts) == len(trajectories) == 1, options)

        costs = [config.passes(self.spec.is_mlp) for config in options.configs]
        return self._threads.map(update_member, range(len(costs)), costs)

    def _update_member(self, p: int, rollouts: list[Trajectory], is_on_policy: bool, options: UpdateOptions) -> Update:
        config, newest = options.configs[p], rollouts[0]
        if self.diverged[p] or not newest.is_real.any():
            return Update()
        reward_scale = self.normalizers.add_returns(p, newest, options.rules, config.gamma)
        # An LSTM's states are overwritten, so the member needs its own copy of the steps.
        steps = newest if is_on_policy else side_by_side(rollouts)
        experience = self._experience(p, steps, is_on_policy, options.rngs[p])
        if not experience.accepted.any():
            # An actor that gives only NaN is left with no samples, so no gradient would show that it has diverged.
            self.diverged[p] = bool(np.isnan(experience.trajectory.log_probs[steps.is_real]).all())
            return Update(kept_fraction=0)

        critic_epochs = config.critic_epochs_for(self.spec.is_mlp)
        batch = self._batch(p, experience, reward_scale, critic_epochs or config.epochs, options)
        explained = explained_variance(batch.samples)
        update = Update()
        if critic_epochs:
            update = self.networks.train(p, batch, is_critic_only=True)
            _, values = self._evaluate(self.networks, p, steps, experience.features, runs_actor=False)
            experience = experience._replace(values=values)
            batch = self._batch(p, experience, reward_scale, config.epochs, options)
        if not update.diverged:
            update = self.networks.train(p, batch, options.freezes_actors)
        self.diverged[p] = update.diverged

        if not options.freezes_actors:
            columns = observed_columns(newest)
            self.normalizers.add_observations(p, newest.observations[:-1, columns], newest.is_real[:, columns])
        kept_fraction = experience.accepted.sum() / steps.is_real.sum()
        return replace(update, explained_variance=explained, kept_fraction=kept_fraction)

    def _experience(self, p: int, steps: Trajectory, is_on_policy: bool, rng: np.random.Generator) -> Experience:
        observations = np.vstack([steps.observations.reshape(steps.kinds.size, -1), steps.final_observations])
        features = self.normalizers.normalize(p, observations)
        magnet_log_probs = None
        # The magnet runs first, so that the stored states of an LSTM end up as the member's own.
        if self._magnets:
            outputs, _ = self._evaluate(self._magnets, p, steps, features, runs_actor=True)
            magnet_log_probs, _ = importance_ratios(self.spec.head, outputs, steps)
        outputs, values = self._evaluate(self.networks, p, steps, features, runs_actor=not is_on_policy)
        if is_on_policy:
            return Experience(steps, features, values, np.ones_like(steps.log_probs), steps.is_real, magnet_log_probs)
        log_probs, ratios = importance_ratios(self.spec.head, outputs, steps)
        accepted = rng.random(ratios.shape) < ratios
        return Experience(steps._replace(log_probs=log_probs), features, values, ratios, accepted, magnet_log_probs)

    def _evaluate(
        self, networks: FusedNetworks, p: int, steps: Trajectory, features: Floats, runs_actor: bool
    ) -> tuple[Floats, Floats]:
        """Return the actor's outputs and the values. An LSTM's states after the first are overwritten on the way."""
        member, count, width = slice(p, p + 1), steps.kinds.size, self.spec.head.output_size
        if self.spec.is_mlp:
            outputs = networks.run("actor", member, features[None, : count if runs_actor else 1])[0]
            return outputs, networks.run("critic", member, features[None]).ravel()
        states = steps.recurrent_state.reshape(1, count, *self.spec.recurrent_shape)
        (outputs,) = networks.unroll(member, features[None, :count], states, steps.is_boundary[None])
        values = outputs[:, width]
        if truncations := len(steps.truncation_times):
            before = steps.truncation_times * steps.kinds.shape[1] + steps.truncation_columns
            states = outputs[before, width + 1 :].reshape(1, truncations, *self.spec.recurrent_shape)
            no_steps = np.zeros((1, 0, truncations), np.bool_)
            values = np.append(values, networks.unroll(member, features[None, count:], states, no_steps)[0, :, width])
        return np.ascontiguousarray(outputs[:, :width]), np.ascontiguousarray(values)

    def _batch(self, p: int, experience: Experience, reward_scale: float, epochs: int, options: UpdateOptions) -> Batch:
        config, steps, sequences = options.configs[p], experience.trajectory, None
        if self.spec.is_recurrent:
            columns, times = steps.is_real.T.nonzero()
            indices = times * steps.kinds.shape[1] + columns
            uses_stored = (times == 0) | steps.is_boundary[times - 1, columns]
            sequences = Sequences(steps.recurrent_state[times, columns], uses_stored, config.sequence_length)
        else:
            indices = np.flatnonzero(experience.accepted)
        samples = to_samples(experience, indices, options.rules, reward_scale, config)
        largest_reward = options.rules.rewards.limits.largest / reward_scale
        settings = standardize_advantages(samples, settings_at(config, options.progress), largest_reward)
        if experience.magnet_log_probs is not None:
            log_ratios = samples.log_probs - experience.magnet_log_probs.ravel()[indices]
            samples.advantages[samples.chosen] -= settings.magnet_coef * log_ratios[samples.chosen]
        length = sequences.length if sequences else 1
        order = shuffled_order(len(indices), epochs, options.rngs[p], length)
        return Batch(
            samples, order, minibatch_bounds(len(indices), epochs, config.minibatch_size, length), settings, sequences
        )
