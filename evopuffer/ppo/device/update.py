"""One PPO update of a process's members on the device, in the order of ppo/update.py.

An update neither moves data nor waits for the device. `read_back` does both, once, when the update is over.
"""

import gc
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import IDLE
from evopuffer.learners.torch.engine import StackedEngine
from evopuffer.learners.torch.graphs import GraphedStep, engine_settings, has_graphs
from evopuffer.ppo.device.epochs import Epochs
from evopuffer.ppo.device.normalizers import DeviceMoments
from evopuffer.ppo.device.policy import BucketPolicy
from evopuffer.ppo.device.rollout import DeviceRollout
from evopuffer.ppo.device.samples import Block, BucketSamples
from evopuffer.ppo.exploration import LAST_EXPLORATION, SPARSE_FRACTION
from evopuffer.ppo.objective import STATISTICS, Update, settings_at
from evopuffer.ppo.policy import BatchedPolicy


class _Carried(NamedTuple):
    """What the process's members carry from one rollout to the next. It is cleared when their envs restart."""

    ages: Tensor
    """The rollouts that each member has taken."""
    discounted_returns: Tensor
    noise_correlations: Tensor


class DevicePPO:
    @engine_settings()
    def __init__(self, rollout: DeviceRollout, pools: bool) -> None:
        self.rollout, self._pools = rollout, pools
        members, device = len(rollout.own_positions), rollout.link.device
        self._ages = np.zeros(members, np.int64)
        self.carried = _Carried(
            torch.zeros(members, dtype=torch.int64, device=device),
            torch.zeros(members, rollout.width * (rollout.members if pools else 1), dtype=torch.float64, device=device),
            torch.zeros(members, device=device),
        )
        self._progress = torch.zeros((), device=device)
        self._generator = torch.Generator(device)
        self._buckets: list[_BucketUpdate] = []
        self._layout: object = None
        self.policies: list[BucketPolicy] = []
        """This stays the same list for as long as the tensors that a captured step reads stay the same."""

    @engine_settings()
    def load(self, policy: BatchedPolicy, configs: Sequence[PPOConfig], sources: Sequence[tuple[int, ...]]) -> None:
        """Begin a generation.

        `sources[p]` lists the positions whose steps the member at position p is given to learn from. If `sources` is
        empty, every member learns from its own steps alone.
        """
        engine, rollout = policy.engine, self.rollout
        assert isinstance(engine, StackedEngine)
        self._policy, reused = policy, [config.reused_rollouts(policy.spec.is_mlp) for config in configs]
        layout = engine.buckets, list(configs), list(sources)
        # A new slot is empty, whatever the members' ages.
        self._ages.clip(max=rollout.slots, out=self._ages)
        self.carried.ages.clamp_(max=rollout.slots)
        if rollout.reserve(1 + max(reused), policy.spec.recurrent_shape) or layout != self._layout:
            self._layout, self._buckets, self.policies = layout, [], []
            if has_graphs(rollout.link.device):
                # The old steps and their graphs refer to each other, and would keep their GPU memory.
                gc.collect()
            for bucket, positions in zip(engine.buckets, engine.positions, strict=True):
                self.policies.append(BucketPolicy(policy, bucket, positions))
                given = [sources[rollout.own_positions[p]] if sources else () for p in positions]
                own_sources = given if self._pools else [(rollout.own_positions[p],) for p in positions]
                shared = [()] * len(positions) if self._pools else given
                blocks = list(map(_blocks, own_sources, shared, (reused[p] for p in positions)))
                bucket_configs = [configs[p] for p in positions]
                samples = BucketSamples(self.policies[-1], rollout, bucket_configs, blocks)
                own_blocks = list(map(len, own_sources))
                self._buckets.append(_BucketUpdate(samples, bucket_configs, own_blocks, self.carried, self._progress))
        for bucket_policy in self.policies:
            bucket_policy.load(policy)
        rollout.return_rules.load(policy.return_rules)

    @engine_settings()
    def follow_return_rules(self, is_rescaled: bool) -> None:
        """Take the host policy's return rules. With `is_rescaled`, the scale of the returns is measured anew."""
        self.rollout.return_rules.load(self._policy.return_rules)
        if is_rescaled:
            self.carried.discounted_returns.zero_()
            for policy in self.policies:
                if policy.normalizers.returns:
                    policy.normalizers.returns.forget()

    def forget(self, positions: Sequence[int]) -> None:
        for position in positions:
            self._ages[position] = 0
            for tensor in self.carried:
                tensor[position].zero_()

    @engine_settings()
    def update(self, progress: float, rng: np.random.Generator, freezes_actors: bool = False) -> None:
        """Train every member on the newest rollout and those that it reuses. The arguments are as in ppo/update.py."""
        self._ages += 1
        self.carried.ages.add_(1)
        self._progress.fill_(progress)
        self._generator.manual_seed(int(rng.integers(2**63)))
        for bucket in self._buckets:
            ages = self._ages[bucket.policy.positions]
            bucket.update(ages, self._generator, freezes_actors, self._policy.engine.is_out_of_time)

    @engine_settings()
    def read_back(self) -> tuple[list[Update], NDArray[np.float64]]:
        """Bring the host's policy up to date. Return the update's results, and each member's next noise correlation."""
        policy, link = self._policy, self.rollout.link
        updates: dict[int, Update] = {}
        for bucket in self._buckets:
            updates |= bucket.read_back(policy)
        policy.refresh_scalers()
        return [updates[p] for p in range(len(policy))], link.to_host(self.carried.noise_correlations.double())


def _blocks(own_sources: Sequence[int], shared: Sequence[int], reused: int) -> list[Block]:
    """A member's own sources come first. Only those feed its normalizers, and only those are reused."""
    earlier = [Block(slot, source) for slot in range(1, reused + 1) for source in own_sources]
    return [Block(0, source) for source in (*own_sources, *shared)] + earlier


class _BucketUpdate:
    def __init__(
        self,
        samples: BucketSamples,
        configs: list[PPOConfig],
        own_blocks: list[int],
        carried: _Carried,
        progress: Tensor,
    ) -> None:
        self._samples, self.policy, self._configs = samples, samples.policy, configs
        self._carried, self._progress = carried, progress
        self._own_columns = max(own_blocks) * samples.rollout.width
        starts, ends = (np.array([settings_at(config, end) for config in configs], np.float32) for end in (0, 1))
        self._starts, self._slopes, self._is_own, self._correlations = self.policy.link.to_device(
            starts,
            np.nan_to_num(ends, posinf=0) - np.nan_to_num(starts, posinf=0),
            np.arange(self._own_columns) // samples.rollout.width < np.array(own_blocks)[:, None, None],
            np.array([config.noise_correlation for config in configs], np.float32),
        )
        self._settings = self._starts.clone()
        changed = [self._settings, *carried, *samples.changed, *self.policy.normalizers.changed]
        self._prepare = GraphedStep("computing advantages", self._prepare_samples, changed)
        self._estimate_again = GraphedStep("computing advantages", self._estimate_anew, changed)
        self._add_observations = GraphedStep("normalizing", self._update_normalizers, self.policy.normalizers.changed)
        is_mlp = self.policy.spec.is_mlp
        self._critic_epochs = self._epochs([config.critic_epochs_for(is_mlp) for config in configs], True)
        self._main_epochs = self._epochs([config.epochs for config in configs], False)
        self._ran: list[Epochs] = []

    def update(
        self, ages: NDArray[np.int64], generator: torch.Generator, is_frozen: bool, is_out_of_time: Callable[[], bool]
    ) -> None:
        self._prepare()
        for epochs in self._critic_epochs:
            epochs.run(ages, generator, is_out_of_time)
        if self._critic_epochs:
            self._estimate_again()
        last = self._frozen_epochs if is_frozen else self._main_epochs
        for epochs in last:
            epochs.run(ages, generator, is_out_of_time)
        self._ran = self._critic_epochs + last
        # The normalizers change only now, so that the update saw every observation as the policy did when it acted.
        if not is_frozen:
            self._add_observations()

    def read_back(self, host: BatchedPolicy) -> dict[int, Update]:
        policy, normalizers = self.policy, self.policy.normalizers
        pairs = (normalizers.observations, host.observation_moments), (normalizers.returns, host.return_moments)
        moments = [(on_device.packed, on_host) for on_device, on_host in pairs if on_device]
        parts = [policy.is_diverged, self._samples.explained_variances, *(packed for packed, _ in moments)]
        parts += [epochs.outcomes for epochs in self._ran]
        joined = policy.link.to_host(torch.cat([part.double() for part in parts], 1))
        is_diverged, explained, *rest = np.split(joined, np.cumsum([part.shape[1] for part in parts[:-1]]), axis=1)
        totals = np.zeros((len(joined), 2 + len(STATISTICS)))
        for epochs, outcomes in zip(self._ran, rest[len(moments) :], strict=True):
            policy.bucket.count_steps(outcomes[:, 0], epochs.is_critic_only)
            totals += 0 if epochs.is_critic_only else outcomes
        totals[:, 1] = is_diverged[:, 0]
        for i, p in enumerate(policy.positions):
            host.diverged[p] = bool(is_diverged[i, 0])
            host.explained_variances[p].add(float(explained[i, 0]))
            for (_, on_host), rows in zip(moments, rest, strict=False):
                earlier = on_host[p]
                on_host[p] = earlier and DeviceMoments.unpacked(rows[i], earlier)
        return {p: Update.of(row) for p, row in zip(policy.positions, totals, strict=True)}

    @cached_property
    def _frozen_epochs(self) -> list[Epochs]:
        return self._epochs([config.epochs for config in self._configs], True)

    def _epochs(self, counts: Sequence[int], is_critic_only: bool) -> list[Epochs]:
        """A minibatch is cut into sequences of one length, so members with different lengths take turns."""
        lengths = [config.sequence_length if self.policy.spec.is_recurrent else 1 for config in self._configs]
        sizes = [config.minibatch_size for config in self._configs]
        turns = {
            turn: [count * (length == turn) for count, length in zip(counts, lengths, strict=True)] for turn in lengths
        }
        return [
            Epochs(self._samples, self._settings, epochs, sizes, length, is_critic_only)
            for length, epochs in turns.items()
            if any(epochs)
        ]

    def _prepare_samples(self) -> None:
        samples, members, carried = self._samples, self.policy.members, self._carried
        is_counted = self._is_own_step()
        rewards = torch.where(is_counted, samples.steps("rewards", self._own_columns), 0)
        count = is_counted.sum((1, 2))
        is_sparse = (rewards > 0).sum((1, 2)) < SPARSE_FRACTION * count
        carried.noise_correlations[members] = self._correlations * (is_sparse & (self._progress < LAST_EXPLORATION))
        if moments := self.policy.normalizers.returns:
            at = members, slice(self._own_columns)
            returns, carried.discounted_returns[at] = samples.running_returns(carried.discounted_returns[at])
            moments.add(returns.flatten(1)[..., None], is_counted.flatten(1))
            totals = torch.where(is_counted, samples.rewards(self._own_columns), 0).sum((1, 2))
            moments.update_reward_scale((totals / count.clamp(min=1))[:, None])
        samples.estimate(carried.ages[members])
        self._write_settings()

    def _estimate_anew(self) -> None:
        self._samples.estimate_again()
        self._write_settings()

    def _write_settings(self) -> None:
        torch.addcmul(self._starts, self._slopes, self._progress, out=self._settings)
        self._settings.mul_(self._samples.setting_factors)

    def _update_normalizers(self) -> None:
        observations = self._samples.steps("observations", self._own_columns)
        self.policy.normalizers.add_observations(observations.flatten(1, 2), self._is_own_step().flatten(1))

    def _is_own_step(self) -> Tensor:
        return (self._samples.steps("kinds", self._own_columns) < IDLE) & self._is_own
