"""The members that one process holds, with their envs. This is where they are trained and measured."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.engines.protocol import STATISTICS, Engine, Update
from evopuffer.envs.episodes import known_means
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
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
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.update import update
from evopuffer.run.budget import EpisodeQuota, critic_warm_up_steps
from evopuffer.run.devices import shares_across_processes, updates_on_device
from evopuffer.run.distributed import Cluster, exchange_trajectories
from evopuffer.run.env_statistics import EnvStatistics, RolloutSummary
from evopuffer.run.state import RunState
from evopuffer.seeding import Stream

if TYPE_CHECKING:
    from evopuffer.run.device_training import DeviceTraining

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
    """With host envs on a CPU, nothing that a member does depends on which process holds it, or with which others."""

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
        on_gpu = any(engine.device != "cpu" for engine in engines.values())
        self._sharing = cluster if shares_across_processes(config, on_gpu) else Cluster()
        """The processes whose members may learn from each other's steps."""
        self._updates_on_device = updates_on_device(config, vec_env.agent_spec, on_gpu)
        self._on_device: DeviceTraining | None = None
        self._sizes = 0, 0
        self._engines, self._evaluation_engines = engines, evaluation_engines
        self.vec_env, self._clock = vec_env, vec_env.clock
        self._strategy = strategy_for(config)
        self._unchecked_info = bool(config.log.info_keys)
        self.members: Sequence[Member] = ()
        """The members as they were when the generation began. `snapshot` returns them as they are now."""

    def begin_generation(self, members: Sequence[Member]) -> None:
        self.members = members
        if not members:
            return
        numbers = self._state.numbers if self._sharing.size > 1 else [member.number for member in members]
        if self._sizes != (sizes := (len(members), len(numbers))):
            self._sizes, self.collector = sizes, self._new_collector(*sizes)
        self._policies = load_policies(self._engines, members)
        self._ppo_configs = [self._config.ppo.with_genes(member.genes) for member in members]
        self._sources = {
            group: self._strategy.rollout_sources(policy.spec, numbers, self._state.search)
            for group, policy in self._policies.items()
        }
        for group, policy in self._policies.items():
            policy.return_rules = self._state.statistics_of(group).rules(self._config.ppo)
        if self._on_device:
            policy, sources = self._policies[SINGLE_AGENT_GROUP], self._sources[SINGLE_AGENT_GROUP]
            self._on_device.ppo.load(policy, self._ppo_configs, sources)
        self._calibration, self._has_reward = _CalibrationBuffer(), False
        self.collector.episodes.begin_generation()
        self.vec_env.set_stage(self._state.stage)

    def _new_collector(self, own_count: int, sharing: int) -> Collector:
        if not self._updates_on_device:
            kind = MultiAgentCollector if self.vec_env.agent_spec.is_multi_agent else SingleAgentCollector
            return kind(self.vec_env, own_count, self._config)
        from evopuffer.run.device_training import DeviceTraining

        engine = self._engines[SINGLE_AGENT_GROUP]
        self._on_device = DeviceTraining(self._config, self.vec_env, engine, self._sharing, sharing)
        return self._on_device.collector

    def reset_envs(self, numbers: Collection[int]) -> None:
        """Start some members on new episodes. The others have to be at the positions where they were."""
        rows = self.collector.index_map.rows.shape[1]
        seeds = {
            p: seeding.env_seeds(self.rng(Stream.ENV_SEEDS, member.number), rows)
            for p, member in enumerate(self.members)
            if member.number in numbers
        }
        self.collector.reset_envs(seeds)
        if self._on_device:
            self._on_device.ppo.forget(list(seeds))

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
        if self._unchecked_info:
            self._check_info_keys()

    def _check_info_keys(self) -> None:
        """A key that the first episodes lack may be misspelled, or may appear only on a success."""
        self.collector.read_back()
        if not self.collector.episodes.for_fitness.has_ended_episodes:
            return
        self._unchecked_info = False
        for episodes in (recent for recent in self.collector.episodes.by_info_key.values() if recent.has_no_values):
            warn(f"{episodes.scoring.description}, which no step's info has had yet; it is logged once it appears")

    def update(self, progress: float, planned_rollouts: int) -> dict[int, tuple[list[float], int]]:
        """Learn from the rollout. Return each member's gradient steps and sums of STATISTICS, and its env steps."""
        self._update_those_due(self._config.horizons[-1], progress)
        with self._clock.timing("learning"):
            self._has_reward = self._has_reward or self.collector.has_reward
            self._calibration.add(self.collector, planned_rollouts)
        return {
            member.number: (self._statistic_sums[p].tolist(), self.collector.steps_taken(p))
            for p, member in enumerate(self.members)
        }

    def add_env_statistics(self, statistics: dict[str, EnvStatistics]) -> None:
        """Add every process's rollout to `statistics`, which the next update then follows. All processes call this."""
        config = self._config
        for group in self._engines:
            own = statistics.setdefault(group, EnvStatistics())
            summary = own.summarize(self.collector, group, config.ppo) if self.members else None
            summaries = [RolloutSummary(*fields) for fields in self._cluster.exchange(summary) if fields]
            is_rescaled = own.add(summaries, config.ppo, config.horizons[-1])
            if self.members:
                self._follow(own.rules(config.ppo), group, is_rescaled)

    def _follow(self, rules: ReturnRules, group: str, is_rescaled: bool) -> None:
        """With `is_rescaled`, the scale of the returns is measured anew."""
        policy = self._policies[group]
        policy.return_rules = rules
        if is_rescaled:
            policy.return_moments = [moments and replace(moments, count=0) for moments in policy.return_moments]
        if self._on_device:
            self._on_device.ppo.follow_return_rules(is_rescaled)
        elif is_rescaled:
            self.collector.rollouts[group].discounted_returns.clear()

    def ended_episodes(self) -> dict[int, list[tuple[float, int, dict[str, float]]]]:
        """Return the score, the length and the logged `info` of each episode that ended in the rollout, by member."""
        self.collector.read_back()
        episodes, sign, ended = self.collector.episodes, self._config.fitness.sign, {}
        for member, envs in zip(self.members, episodes.envs, strict=True):
            info = {key: recent.just_ended(envs) for key, recent in episodes.by_info_key.items()}
            ended[member.number] = [
                (sign * score, length, {key: pairs[i][0] for key, pairs in info.items() if not math.isnan(pairs[i][0])})
                for i, (score, length) in enumerate(episodes.for_fitness.just_ended(envs))
            ]
        return ended

    def training_means(self) -> dict[int, dict[str, float]]:
        """Return each member's episode length and explained variance in this generation, under their logged names."""
        episodes = self.collector.episodes
        return {
            member.number: {
                "episode_length": episodes.for_fitness.mean_length(episodes.envs[p]),
                "explained_variance": fmean(policy.explained_variances[p].value for policy in self._policies.values()),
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
            learners = {}
            for group, policy in self._policies.items():
                returns, offset = policy.return_moments[p], policy.return_rules.rewards.value_offset
                returns = returns and replace(returns, value_offset=offset(self._ppo_configs[p].gamma))
                learners[group] = Learner(networks[group][p], policy.observation_moments[p], returns)
            tensors = (tensor for learner in learners.values() for tensor in learner.network.weights.values())
            is_finite = all(np.isfinite(tensor).all() for tensor in tensors)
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
        missing = {p: max(quota.episodes - len(scores), 0) for p, scores in trained.items()}
        # A top-up is sampled, like the training episodes that it stands beside.
        evaluator = self._evaluator(self._policies, self.vec_env.evaluation if greedy else self.vec_env.top_up)
        results = {member.number: Measurement.of([], [], EvaluationResult()) for member in members}
        for p, evaluated in evaluator.evaluate(missing, quota.cap, self.rng(Stream.TOP_UP), greedy).items():
            unread = episodes.for_gate.take_unread(episodes.envs[p]) if trained[p] else []
            # Whole training episodes say more alone than beside episodes that the clock cut off.
            is_left_out = evaluated.is_cut_by_clock and trained[p]
            evaluated = (
                EvaluationResult(steps=evaluated.steps) if is_left_out else self._with_scores_only(evaluated, quota)
            )
            for recent, joined in ((episodes.by_group, evaluated.groups), (episodes.by_info_key, evaluated.info)):
                for name, kept in () if greedy else recent.items():
                    joined[name] = kept.sample(episodes.envs[p], longest, self._config.pools) + joined.get(name, [])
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

    def _with_scores_only(self, result: EvaluationResult, quota: EpisodeQuota) -> EvaluationResult:
        """Drop the episodes that the clock cut off before they gave `fitness.info_key`. Any other lack is an error."""
        if any(map(math.isnan, result.returns)) and not result.is_cut_by_clock:
            remedy = "see fitness.max_episode_steps, or raise train.total_steps"
            raise self.vec_env.scorings[0].missing(f"was cut off after {quota.cap} steps; {remedy}")
        return scored_only(result)

    def rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        rollout = self._state.unfinished.done if self._state.unfinished else 0
        return seeding.generator(self._config.train.seed, stream, self._state.generation, member, rollout)

    def _update_those_due(self, time: int, progress: float) -> None:
        """Update the members whose horizon divides `time`, on that many of the latest steps."""
        state = self._state
        is_frozen = state.trained_steps < critic_warm_up_steps(self._config)
        with self._clock.timing("learning"):
            if self._on_device:
                sources = self._sources[SINGLE_AGENT_GROUP]
                updates = [self._on_device.update(sources, progress, self._rngs[0], is_frozen)]
            else:
                due = [horizon for horizon in self._config.horizons if time % horizon == 0]
                updates = [self._update_on_host(g, h, progress, is_frozen) for h in due for g in self._policies]
        for results in updates:
            self._statistic_sums += [np.append(result.steps, result.totals) for result in results]
        turn = state.generation + (state.unfinished.done if state.unfinished else 0)
        for rollout in self.collector.rollouts.values() if self._config.pools else ():
            rollout.noise_correlations *= [
                explores_in_turn(rollout.width, turn + member.number) for member in self.members
            ]

    def _update_on_host(self, group: str, horizon: int, progress: float, is_frozen: bool) -> list[Update]:
        policy, rollout, others = self._policies[group], self.collector.latest(horizon)[group], []
        configs = [config if config.horizon == horizon else None for config in self._ppo_configs]
        if sources := self._sources[group]:
            others = exchange_trajectories(self._sharing, [rollout.trajectory(p) for p in range(len(policy))], sources)
        if not self._config.pools:
            return update(policy, rollout, configs, progress, self._rngs, shared=others, freezes_actors=is_frozen)
        rngs = [
            self.rng(Stream.POOLED_UPDATE, member.number if self._strategy.is_ensemble else 0)
            for member in self.members
        ]
        return update(policy, rollout, configs, progress, rngs, pooled=others, freezes_actors=is_frozen)

    def _has_diverged(self, position: int) -> bool:
        return any(policy.diverged[position] for policy in self._policies.values())

    def _evaluator(self, policies: Mapping[str, BatchedPolicy], index_map: IndexMap) -> Evaluator:
        kind = MatchRunner if self.vec_env.agent_spec.is_multi_agent else Evaluator
        return kind(policies, self.vec_env, index_map, self._config.agents.reduce)


def scored_only(result: EvaluationResult) -> EvaluationResult:
    """Drop the episodes that were cut off before they gave `fitness.info_key`."""
    kept = [i for i, score in enumerate(result.returns) if not math.isnan(score)]
    returns, gate_scores = ([scores[i] for i in kept] for scores in (result.returns, result.gate_scores))
    return replace(result, returns=returns, gate_scores=gate_scores)


class _CalibrationBuffer:
    """Keeps a sample of each member's raw inputs, spread over a generation's rollouts."""

    def __init__(self) -> None:
        self._samples: list[dict[str, list[Inputs]]] = []
        self._rollouts, self._stride = 0, 1

    def add(self, collector: Collector, planned_rollouts: int) -> None:
        is_due = self._rollouts % self._stride == 0
        self._rollouts += 1
        if not is_due:
            return
        # A limit on time may end the generation long before its planned rollouts.
        spread = min(planned_rollouts, 4 * self._rollouts, 4 * _CALIBRATION_ROLLOUTS)
        self._samples.append(
            collector.sample_inputs(-(-_CALIBRATION_SAMPLES // spread), -(-_CALIBRATION_IMAGES // spread))
        )
        if len(self._samples) > _CALIBRATION_ROLLOUTS:
            self._samples = self._samples[::2]
            self._stride *= 2

    def batches(self, position: int) -> CalibrationBatches:
        return {
            group: Inputs._make(
                map(np.concatenate, zip(*(sample[group][position] for sample in self._samples), strict=True))
            )
            for group in (self._samples[0] if self._samples else ())
        }
