"""What a shape bucket's members learn from: their columns of the rollouts, with values, ratios and advantages.

ppo/advantages.py and ppo/off_policy.py have the equations. The host keeps a step with the probability of its importance
ratio, which would give a varying number of samples. Here the ratio is the step's weight, as it is there on average.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evopuffer.config.ppo import PPOConfig
from evopuffer.envs.buffers import CHOSEN, DROPPED, FORCED, IDLE
from evopuffer.learners.torch.batching import Targets
from evopuffer.learners.torch.network import StackInputs
from evopuffer.ppo.batches import RARE_REWARDS, USUAL_ADVANTAGE
from evopuffer.ppo.device.policy import BucketPolicy
from evopuffer.ppo.device.rollout import DeviceRollout, linear_recurrence, take
from evopuffer.ppo.objective import Settings

# A step with a lower ratio is left out, since PPO's own ratio for so unlikely an action could overflow.
_LEAST_RATIO = 1e-4
_NEVER_FILLED = 2**30


class Block(NamedTuple):
    """The columns that the member at the position `source` filled, `slot` rollouts before the newest."""

    slot: int
    source: int


class BucketSamples:
    """A member's samples are numbered column by column, so those of one env follow one another."""

    def __init__(
        self, policy: BucketPolicy, rollout: DeviceRollout, configs: Sequence[PPOConfig], blocks: Sequence[list[Block]]
    ) -> None:
        """Each member's blocks are in the order of their slots, so those that are filled by now come first."""
        self.policy, self.rollout = policy, rollout
        self._is_on_policy = all(
            member_blocks == [(0, rollout.own_positions[p])]
            for p, member_blocks in zip(policy.positions, blocks, strict=True)
        )
        horizon, width, most = rollout.horizon, rollout.width, max(map(len, blocks))
        slots = [[block.slot for block in member_blocks] for member_blocks in blocks]
        self.slots = np.array([row + [_NEVER_FILLED] * (most - len(row)) for row in slots])
        padded = np.array([member_blocks + member_blocks[:1] * (most - len(member_blocks)) for member_blocks in blocks])
        columns = ((padded[..., :1] * rollout.members + padded[..., 1:]) * width + np.arange(width)).reshape(
            len(blocks), -1
        )
        decays = np.array([[config.gamma, config.gamma * config.gae_lambda] for config in configs], np.float32)
        columns_on_device, self._slots, decays_on_device = policy.link.to_device(columns, self.slots, decays)
        self._gamma, self._trace_decay = decays_on_device[..., None, None].unbind(1)
        times = torch.arange(horizon + 1, device=policy.link.device)
        self.places = times[:, None] * rollout.columns + columns_on_device[:, None]
        """[P, T + 1, N]: where each of a member's entries is in the rollout."""
        self._sample_places = self.places[:, :-1].mT.flatten()
        self.per_member = len(self._sample_places) // len(blocks)

        self._log_probs, self._ratios = decays_on_device.new_zeros((2, *self.places[:, :-1].shape))
        self._table = decays_on_device.new_zeros((len(self._sample_places), 6))
        self._states = decays_on_device.new_zeros((len(self._sample_places), *policy.spec.recurrent_shape))
        self.weights = decays_on_device.new_zeros(len(self._sample_places))
        self.counts = torch.zeros_like(self._slots[:, :1])
        """[P, 1]: how many samples each member's filled blocks hold."""
        self.explained_variances = decays_on_device.new_zeros((len(blocks), 1))
        self.setting_factors = decays_on_device.new_ones((len(blocks), len(Settings._fields)))
        """What each member's Settings are multiplied by, to suit the scale of its advantages."""
        self.changed = [self._log_probs, self._ratios, self._table, self._states, self.weights, self.counts]
        self.changed += [self.explained_variances, self.setting_factors, policy.is_diverged]

    def estimate(self, ages: Tensor) -> None:
        """Compute the samples of an update. A member has taken `ages` rollouts since its envs restarted."""
        is_filled = self._slots < ages[:, None]
        self.counts.copy_(is_filled.sum(1, keepdim=True) * self.rollout.width * self.rollout.horizon)
        values, final_values, log_probs = self._evaluate(runs_actor=not self._is_on_policy)
        kinds, behaviour = self.steps("kinds"), self.steps("log_probs")
        self._log_probs.copy_(behaviour if log_probs is None else log_probs)
        ratios = (self._log_probs - behaviour).clamp_(max=0).exp_()
        # A log-probability that has overflowed gives NaN, which fails the comparison too.
        ratios = torch.where((kinds == CHOSEN) & (ratios >= _LEAST_RATIO), ratios, kinds == FORCED)
        is_filled = is_filled.repeat_interleave(self.rollout.width, 1)[:, None]
        self._ratios.copy_(ratios * is_filled)
        # An actor that gives only NaN is left with no samples, so no gradient would show that it has diverged.
        is_chosen = (is_filled & (kinds == CHOSEN)).flatten(1)
        is_number = is_chosen & ~self._log_probs.isnan().flatten(1)
        self.policy.is_diverged |= is_chosen.any(1, keepdim=True) & ~is_number.any(1, keepdim=True)
        self.weights.copy_(self._ratios.mT.flatten())
        errors, returns = self._fill_table(values, final_values)
        unexplained, total = (_mean_and_variance(terms, self._ratios)[1] for terms in (errors, returns))
        self.explained_variances.copy_(1 - (unexplained / total)[:, 0])

    def estimate_again(self) -> None:
        """Compute the advantages from the values that the critics give now."""
        self._fill_table(*self._evaluate(runs_actor=False)[:2])

    def minibatch(self, indices: Tensor, sequence_length: int) -> tuple[StackInputs, Targets]:
        """Gather [P, B] samples, which are numbered across the members."""
        places, is_recurrent = take(self._sample_places, indices), self.policy.spec.is_recurrent
        inputs = self._inputs(places, take(self._states, indices) if is_recurrent else None)
        *scalars, restarts = take(self._table, indices).movedim(2, 0).contiguous()
        targets = Targets(self.rollout.take("actions", places).mT, self.rollout.take("masks", places).mT, *scalars)
        return inputs._replace(restarts=restarts, sequence_length=sequence_length), targets

    def steps(self, name: str, columns: int | None = None) -> Tensor:
        """Return [P, T, N, ...] entries of the rollout, or only those of each member's first columns."""
        return self.rollout.take(name, self.places[:, :-1, :columns])

    def rewards(self, columns: int | None = None) -> Tensor:
        """Return `steps` of the rewards, centred and clipped but not yet scaled."""
        return self.rollout.return_rules.transformed(self.steps("rewards", columns), self.steps("ended", columns))

    def running_returns(self, carried: Tensor) -> tuple[Tensor, Tensor]:
        """Return the discounted returns so far in the columns of `carried`, and what the next rollout starts from."""
        columns = carried.shape[1]
        rewards, ended, kinds = self.rewards(columns), self.steps("ended", columns), self.steps("kinds", columns)
        goes_on = (kinds < IDLE) & ~ended
        decays = torch.where(goes_on, self._gamma, (kinds >= IDLE) & (kinds != DROPPED))
        after = linear_recurrence(torch.where(goes_on, rewards, 0), decays.double(), carried)
        return rewards + self._gamma * torch.cat([carried[:, None], after[:, :-1]], 1), after[:, -1]

    def _fill_table(self, values: Tensor, final_values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the advantages before they are standardized, and the returns."""
        ended, kinds, ratios = self.steps("ended"), self.steps("kinds"), self._ratios
        # A terminal state is worth 0. A truncated episode bootstraps from its final observation.
        rules, normalizers = self.rollout.return_rules, self.policy.normalizers
        bootstraps = ~self.steps("terminated") & (rules.bootstraps != 0)
        next_values = torch.where(ended, torch.where(bootstraps, final_values, 0), values[:, 1:])
        rewards, values = normalizers.scale_rewards(self.rewards()), values[:, :-1]
        td_errors = torch.where(ratios > 0, rewards + self._gamma * next_values - values, 0)
        is_boundary = ended | (kinds >= IDLE)
        decays = self._trace_decay * torch.nn.functional.pad(ratios[:, 1:], (0, 0, 0, 1)) * ~is_boundary
        advantages = linear_recurrence(td_errors, decays, torch.zeros_like(values[:, 0]), backward=True)

        chosen = (kinds == CHOSEN) & (ratios > 0)
        mean, variance = _mean_and_variance(advantages, ratios * chosen)
        largest_reward = normalizers.scale_rewards(rules.largest_reward.expand_as(mean))
        count = (ratios * chosen).sum((1, 2), keepdim=True).clamp_(min=1)
        own_deviation = variance.sqrt() + 1e-8
        deviation = torch.maximum(own_deviation, largest_reward * (RARE_REWARDS / count).sqrt())
        # A single advantage would become 0.
        has_several = chosen.sum((1, 2), keepdim=True) > 1
        standardized = torch.where(has_several, (advantages - mean) / deviation, advantages)
        factors = {
            "entropy_coef": own_deviation / deviation,
            "max_grad_norm": (largest_reward / deviation / USUAL_ADVANTAGE).clamp_(min=1),
        }
        for name, factor in factors.items():
            self.setting_factors[:, Settings._fields.index(name)] = torch.where(has_several, factor, 1).flatten()
        restarts = torch.nn.functional.pad(is_boundary[:, :-1].float(), (0, 0, 1, 0), value=1)
        log_probs, returns = torch.where(chosen, self._log_probs, 0), values + advantages
        fields = [chosen.float(), log_probs, values, standardized, returns, restarts]
        self._table.copy_(torch.stack([field.mT for field in fields], 3).flatten(0, 2))
        return advantages, returns

    def _evaluate(self, runs_actor: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the values of all observations and of the final ones, and the log-probabilities of the actions."""
        shape = self.places.shape[1:]
        if self.policy.spec.is_recurrent:
            values, final_values, log_probs = self._evaluate_in_order(runs_actor)
        else:
            values, log_probs, _ = self._run(self.places.flatten(1), None, runs_actor)
            final_values = self._run(self.places[:, :-1].flatten(1), None, False, "final_")[0]
        steps = None if log_probs is None else log_probs.unflatten(1, shape)[:, :-1]
        return values.unflatten(1, shape), final_values.unflatten(1, (-1, shape[1])), steps

    def _evaluate_in_order(self, runs_actor: bool) -> tuple[Tensor, Tensor, Tensor | None]:
        """Run the present LSTMs through each column, from its first stored state, and keep the states on the way."""
        state = self.rollout.take("recurrent_state", self.places[:, 0])
        is_boundary = (self.steps("ended") | (self.steps("kinds") >= IDLE))[..., None, None, None]
        states = self._states.unflatten(0, (len(self.places), -1, self.rollout.horizon))
        values, final_values, log_probs = [], [], []
        for time, places in enumerate(self.places.unbind(1)):
            value, log_prob, next_state = self._run(places, state, runs_actor)
            values.append(value)
            log_probs.append(log_prob)
            if time < self.rollout.horizon:
                assert next_state is not None
                states[:, :, time] = state
                final_values.append(self._run(places, next_state, False, "final_")[0])
                state = next_state.masked_fill(is_boundary[:, time], 0)
        return torch.cat(values, 1), torch.cat(final_values, 1), _joined(log_probs)

    def _run(
        self, places: Tensor, state: Tensor | None, runs_actor: bool, prefix: str = ""
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the values, log-probabilities and next recurrent states of [P, n] entries."""
        values, log_probs, states = [], [], []
        for start in range(0, places.shape[1], self.policy.samples_at_once):
            part = slice(start, start + self.policy.samples_at_once)
            inputs = self._inputs(places[:, part], None if state is None else state[:, part], prefix)
            outputs, value, next_state = self.policy.bucket.forward(inputs, runs_actor)
            assert value is not None
            values.append(value)
            states.append(None if next_state is None else next_state.movedim(-1, 1))
            taken = (self.rollout.take(name, places[:, part]) for name in ("actions", "masks"))
            log_probs.append(None if outputs is None else self.policy.log_probs(outputs, *taken))
        return torch.cat(values, 1), _joined(log_probs), _joined(states)

    def _inputs(self, places: Tensor, state: Tensor | None, prefix: str = "") -> StackInputs:
        pixels = self.rollout.take(f"{prefix}pixels", places) if self.policy.spec.images else None
        return self.policy.inputs(self.rollout.take(f"{prefix}observations", places), pixels, state)


def _joined(parts: Sequence[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present, 1) if present else None


def _mean_and_variance(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    total = weights.sum((1, 2), keepdim=True).clamp_(min=_LEAST_RATIO)
    mean = (weights * values).sum((1, 2), keepdim=True) / total
    return mean, (weights * (values - mean).square()).sum((1, 2), keepdim=True) / total
