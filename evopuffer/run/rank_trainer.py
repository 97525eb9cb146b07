"""The members that one process holds, with their envs. This is where they are trained and measured."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from evopuffer import seeding
from evopuffer.config.ppo import PPOConfig
from evopuffer.config.schema import Config
from evopuffer.engines.protocol import STATISTICS, Engine, Update
from evopuffer.envs.buffers import IDLE
from evopuffer.envs.episodes import known_means
from evopuffer.envs.vec_env import IndexMap, VecEnv
from evopuffer.errors import warn
from evopuffer.multiagent.collect import MultiAgentCollector
from evopuffer.multiagent.matches import MatchRunner
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Learner, Member
from evopuffer.pbt.mutation import CalibrationBatches
from evopuffer.pbt.strategies import strategy_for
from evopuffer.ppo.collect import Collector, SingleAgentCollector
from evopuffer.ppo.evaluate import EvaluationResult, Evaluator
from evopuffer.ppo.exploration import explores_in_turn
from evopuffer.ppo.policy import BatchedPolicy, load_policies
from evopuffer.ppo.rollout import Rollout
from evopuffer.ppo.update import update
from evopuffer.run.budget import EpisodeQuota, critic_warm_up_steps
from evopuffer.run.distributed import Cluster, exchange_trajectories
from evopuffer.run.state import RunState
from evopuffer.seeding import Stream

# These many inputs are kept for refitting a child's layers. They span the generation, because envs whose episodes are
# equally long stay in step, and one rollout then shows only one phase of an episode.
_CALIBRATION_SAMPLES = 2048
_CALIBRATION_IMAGES = 256
# Beyond this many rollouts every other one is dropped, so that memory does not grow with a generation's length.
_CALIBRATION_ROLLOUTS = 128


class Measurement(NamedTuple):
    """A member's episodes in one generation. A diverged member has none."""

    scores: list[float]
    gate_scores: list[float]
    """The scores of those episodes that the curriculum's gate has not been given before."""
    evaluation_episodes: int
    evaluation_steps: int
    capped: int
    group_returns: Mapping[str, float]
    longest_ended: int
    longest_capped: int
    info: Mapping[str, float]

    @classmethod
    def of(cls, trained: list[float], unread: list[float], evaluated: EvaluationResult) -> "Measurement":
        """Join the scores of training episodes, and those that the gate has not read, with evaluation episodes."""
        scores = trained + evaluated.returns, unread + evaluated.gate_scores
        counts = len(evaluated.returns), evaluated.steps, evaluated.capped
        lengths = evaluated.longest_ended, evaluated.longest_capped
        return cls(*scores, *counts, evaluated.group_returns, *lengths, known_means(evaluated.info))


class TrainingSummary(NamedTuple):
    """What a process has seen of its training episodes in one generation."""

    longest_ended: int = 0
    longest_unfinished: int = 0
    has_reward: bool = False
    first_scores: Sequence[float] = ()


class RankTrainer:
    """Nothing that a member does depends on which process holds it, or on which other members that process holds."""

    def __init__(
        self,
        config: Config,
        state: RunState,
        engines: Mapping[str, Engine],
        evaluation_engines: Mapping[str, Engine],
        vec_env: VecEnv,
        cluster: Cluster,
    ) -> None:
        self._config, self._state, self._cluster = config, state, cluster
        self._engines, self._evaluation_engines = engines, evaluation_engines
        self.vec_env, self._clock = vec_env, vec_env.clock
        self._strategy = strategy_for(config)
        self._unchecked_info = bool(config.log.info_keys)
        self._is_resumed = state.steps > 0
        self.members: Sequence[Member] = ()
        """The members as they were when the generation began. `snapshot` returns them as they are now."""

    def begin_generation(self, members: Sequence[Member]) -> None:
        if members and len(members) != len(self.members):
            kind = MultiAgentCollector if self.vec_env.agent_spec.is_multi_agent else SingleAgentCollector
            self.collector: Collector = kind(self.vec_env, len(members), self._config)
        self.members = members
        if members:
            self._policies = load_policies(self._engines, members)
            self._ppo_configs = [self._config.ppo.with_genes(member.genes) for member in members]
            self._calibration, self._has_reward = _CalibrationBuffer(len(members)), False
            self.collector.episodes.begin_generation()
            self.vec_env.set_stage(self._state.stage)

    def restart(self, numbers: Collection[int]) -> None:
        """Start some members on new episodes. The others have to be at the positions where they were."""
        rows = self.collector.index_map.rows.shape[1]
        self.collector.restart(
            {
                p: seeding.env_seeds(self.rng(Stream.ENV_SEEDS, member.number), rows)
                for p, member in enumerate(self.members)
                if member.number in numbers
            }
        )

    def collect(self, progress: float) -> None:
        """Take one rollout. Members whose horizon is shorter than the longest are also updated along the way."""
        horizons, profile = self._config.horizons, self._clock.profile
        self._rngs = [self.rng(Stream.TRAINING, member.number) for member in self.members]
        self._statistic_sums = np.zeros((len(self.members), 1 + len(STATISTICS)))
        for time in range(horizons[0], horizons[-1] + 1, horizons[0]):
            self.collector.inference_seconds = 0.0
            with self._clock.timing("env"):
                self.collector.collect(self._policies, self._rngs)
            profile["env"] -= self.collector.inference_seconds
            profile["inference"] += self.collector.inference_seconds
            if time < horizons[-1]:
                self._update_those_due(time, progress)
        if self._unchecked_info and self.collector.episodes.for_fitness.has_ended_episodes:
            self._check_info_keys()

    def _check_info_keys(self) -> None:
        """A resumed run only warns, since its key may be a rare one that it has been logging."""
        self._unchecked_info = False
        for episodes in (own for own in self.collector.episodes.by_info_key.values() if own.has_no_values):
            if not self._is_resumed:
                raise episodes.scoring.missing("ended")
            warn(str(episodes.scoring.missing("ended")))

    def update(self, progress: float, planned_rollouts: int) -> dict[int, tuple[list[float], int]]:
        """Learn from the rollout. Return each member's gradient steps and sums of STATISTICS, and its env steps."""
        self._update_those_due(self._config.horizons[-1], progress)
        with self._clock.timing("learning"):
            rollouts = self.collector.rollouts
            self._has_reward = self._has_reward or any(rollout.rewards.any() for rollout in rollouts.values())
            self._calibration.add(rollouts, planned_rollouts)
        return {
            member.number: (self._statistic_sums[p].tolist(), self.collector.steps_taken(p))
            for p, member in enumerate(self.members)
        }

    def ended_episodes(self) -> dict[int, list[tuple[float, int, dict[str, float]]]]:
        """Return the score, the length and the logged `info` of each episode that ended in the rollout, by member."""
        episodes, sign, ended = self.collector.episodes, self._config.fitness.sign, {}
        for member, envs in zip(self.members, episodes.envs, strict=True):
            info = {key: own.just_ended(envs) for key, own in episodes.by_info_key.items()}
            ended[member.number] = [
                (sign * score, length, {key: own[i][0] for key, own in info.items() if not math.isnan(own[i][0])})
                for i, (score, length) in enumerate(episodes.for_fitness.just_ended(envs))
            ]
        return ended

    def training_means(self) -> dict[int, dict[str, float]]:
        """Return each member's episode length and explained variance in this generation, under their logged names."""
        episodes = self.collector.episodes
        return {
            member.number: {
                "episode_length": episodes.for_fitness.mean_length(episodes.envs[p]),
                "explained_variance": fmean(own.explained_variances[p].value for own in self._policies.values()),
            }
            for p, member in enumerate(self.members)
        }

    def training_summary(self) -> TrainingSummary:
        episodes = self.collector.episodes.for_fitness
        first = episodes.first_scores[~np.isnan(episodes.first_scores)] if self._state.generation == 0 else []
        return TrainingSummary(episodes.longest_ended, episodes.longest_unfinished, self._has_reward, list(first))

    def awaits_episodes(self, longest: int) -> bool:
        """Return whether some member has no training episodes for its fitness, and may yet get them.

        A pooled member needs one from each of its envs, since an older episode says nothing of its present genes.
        """
        episodes, pools = self.collector.episodes.for_fitness, self._config.pools
        return any(
            not (self._has_diverged(p) or episodes.has_overlong(envs, longest))
            and not (episodes.all_have_ended(envs) if pools else episodes.sample(envs, longest))
            for p, envs in enumerate(self.collector.episodes.envs)
        )

    def snapshot(self) -> tuple[list[Member], dict[int, CalibrationBatches]]:
        """Return the members as they now are, and inputs that each has seen in this generation."""
        if not self.members:
            return [], {}
        networks = {group: policy.engine.unload() for group, policy in self._policies.items()}
        members = []
        for p, member in enumerate(self.members):
            learners = {
                group: Learner(networks[group][p], policy.observation_moments[p], policy.return_moments[p])
                for group, policy in self._policies.items()
            }
            is_finite = all(np.isfinite(w).all() for own in networks.values() for w in own[p].weights.values())
            members.append(replace(member, learners=learners, diverged=self._has_diverged(p) or not is_finite))
        return members, {member.number: self._calibration.batches(p) for p, member in enumerate(members)}

    def measure(self, members: Sequence[Member], quota: EpisodeQuota, longest: int) -> dict[int, Measurement]:
        """Return the training episodes of each member of a snapshot, topped up or replaced by evaluation episodes."""
        episodes, greedy = self.collector.episodes, self._config.fitness.source == "evaluation"
        trained = {
            p: [] if greedy else episodes.for_fitness.sample(episodes.envs[p], longest, self._config.pools)
            for p, member in enumerate(members)
            if not member.diverged
        }
        missing = {p: max(quota.episodes - len(own), 0) for p, own in trained.items()}
        # A top-up is sampled, like the training episodes that it stands beside.
        evaluator = self._evaluator(self._policies, self.vec_env.evaluation if greedy else self.vec_env.top_up)
        results = {member.number: Measurement.of([], [], EvaluationResult()) for member in members}
        for p, evaluated in evaluator.evaluate(missing, quota.cap, self.rng(Stream.TOP_UP), greedy).items():
            unread = episodes.for_gate.take_unread(episodes.envs[p]) if trained[p] else []
            # Whole training episodes say more alone than beside episodes that the clock cut off.
            is_left_out = evaluated.is_cut_by_clock and trained[p]
            evaluated = (
                EvaluationResult(steps=evaluated.steps) if is_left_out else self.with_scores_only(evaluated, quota)
            )
            for recent, joined in ((episodes.by_group, evaluated.groups), (episodes.by_info_key, evaluated.info)):
                for name, own in () if greedy else recent.items():
                    joined[name] = own.sample(episodes.envs[p], longest, self._config.pools) + joined.get(name, [])
            results[members[p].number] = Measurement.of(trained[p], unread, evaluated)
        return results

    def evaluate(
        self, members: Sequence[Member], quota: EpisodeQuota, stream: Stream, wave: int = 0, greedy: bool = True
    ) -> dict[int, EvaluationResult]:
        """Play any members on the evaluation envs. Each `wave` of a stream has seeds of its own."""
        evaluator = self._evaluator(load_policies(self._evaluation_engines, members), self.vec_env.evaluation)
        episodes = dict.fromkeys(range(len(members)), quota.episodes)
        results = evaluator.evaluate(episodes, quota.cap, self.rng(stream, wave), greedy)
        return {members[p].number: result for p, result in results.items()}

    def with_scores_only(self, result: EvaluationResult, quota: EpisodeQuota) -> EvaluationResult:
        """Drop the episodes that the clock cut off before they gave `fitness.info_key`. Any other lack is an error."""
        kept = [i for i, score in enumerate(result.returns) if not math.isnan(score)]
        if len(kept) == len(result.returns):
            return result
        if not result.is_cut_by_clock:
            remedy = "see fitness.max_episode_steps, or raise train.total_steps"
            raise self.vec_env.scorings[0].missing(f"was cut off after {quota.cap} steps; {remedy}")
        returns, gate_scores = ([scores[i] for i in kept] for scores in (result.returns, result.gate_scores))
        return replace(result, returns=returns, gate_scores=gate_scores)

    def rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        rollout = self._state.unfinished.done if self._state.unfinished else 0
        return seeding.generator(self._config.train.seed, stream, self._state.generation, member, rollout)

    def _update_those_due(self, time: int, progress: float) -> None:
        """Update the members whose horizon divides `time`, on that many of the latest steps."""
        with self._clock.timing("learning"):
            for horizon in [horizon for horizon in self._config.horizons if time % horizon == 0]:
                configs = [config if config.horizon == horizon else None for config in self._ppo_configs]
                for group, rollout in self.collector.latest(horizon).items():
                    results = self._update_group(self._policies[group], rollout, configs, progress)
                    self._statistic_sums += [np.append(result.steps, result.totals) for result in results]

    def _update_group(
        self, policy: BatchedPolicy, rollout: Rollout, configs: Sequence[PPOConfig | None], progress: float
    ) -> list[Update]:
        state, others = self._state, []
        is_frozen = state.trained_steps < critic_warm_up_steps(self._config)
        if sources := self._strategy.rollout_sources(policy.spec, state.numbers, state.search):
            others = exchange_trajectories(self._cluster, [rollout.trajectory(p) for p in range(len(policy))], sources)
        if not self._config.pools:
            return update(policy, rollout, configs, progress, self._rngs, shared=others, freezes_actors=is_frozen)
        rngs = [self.rng(Stream.POOLED_UPDATE, own.number if self._strategy.is_ensemble else 0) for own in self.members]
        results = update(policy, rollout, configs, progress, rngs, pooled=others, freezes_actors=is_frozen)
        turn = state.generation + (state.unfinished.done if state.unfinished else 0)
        rollout.noise_correlations *= [explores_in_turn(rollout.width, turn + own.number) for own in self.members]
        return results

    def _has_diverged(self, position: int) -> bool:
        return any(policy.diverged[position] for policy in self._policies.values())

    def _evaluator(self, policies: Mapping[str, BatchedPolicy], index_map: IndexMap) -> Evaluator:
        kind = MatchRunner if self.vec_env.agent_spec.is_multi_agent else Evaluator
        return kind(policies, self.vec_env, index_map, self._config.agents.reduce)


class _CalibrationBuffer:
    """Keeps a sample of each member's raw inputs, spread over a generation's rollouts."""

    def __init__(self, members: int) -> None:
        self._members = members
        self._samples: list[dict[str, list[Inputs]]] = []
        self._rollouts, self._stride = 0, 1

    def add(self, rollouts: Mapping[str, Rollout], planned_rollouts: int) -> None:
        is_due = self._rollouts % self._stride == 0
        self._rollouts += 1
        if not is_due:
            return
        # A limit on time may end the generation long before its planned rollouts.
        spread = min(planned_rollouts, 4 * self._rollouts, 4 * _CALIBRATION_ROLLOUTS)
        self._samples.append(
            {group: [_sample(own, p, spread) for p in range(self._members)] for group, own in rollouts.items()}
        )
        if len(self._samples) > _CALIBRATION_ROLLOUTS:
            self._samples = self._samples[::2]
            self._stride *= 2

    def batches(self, position: int) -> CalibrationBatches:
        return {
            group: Inputs._make(map(np.concatenate, zip(*(own[group][position] for own in self._samples), strict=True)))
            for group in (self._samples[0] if self._samples else ())
        }


def _sample(rollout: Rollout, position: int, spread: int) -> Inputs:
    """Return evenly spaced inputs of one member, from one of `spread` rollouts."""
    count = -(-(_CALIBRATION_IMAGES if rollout.planes.size else _CALIBRATION_SAMPLES) // spread)
    kinds = rollout.kinds[:, rollout.columns_of(position)]
    steps = np.flatnonzero(kinds[:-1] < IDLE)
    steps = steps if len(steps) else np.arange(kinds.size)
    chosen = steps[np.linspace(0, len(steps) - 1, min(count, len(steps))).astype(np.int64)]
    at = chosen // rollout.width, position * rollout.width + chosen % rollout.width
    return Inputs(rollout.observations[at], rollout.frames.read(rollout.planes[at]), rollout.recurrent_state[at])
