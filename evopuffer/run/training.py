"""The members that one process holds, with their envs. This is where they are trained."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import VecEnv
from evopuffer.errors import warn
from evopuffer.learners.engine import Engine
from evopuffer.multiagent.collect import MultiAgentCollector
from evopuffer.networks.forward import Inputs
from evopuffer.networks.member import Member, Model
from evopuffer.pbt.genes import searched_genes
from evopuffer.pbt.mutation import CalibrationBatches
from evopuffer.ppo.collect import Collector, SingleAgentCollector
from evopuffer.ppo.env_statistics import EnvStatistics, RolloutSummary
from evopuffer.ppo.exploration import explores_in_turn
from evopuffer.ppo.objective import STATISTICS, Update
from evopuffer.ppo.policy import load_policies
from evopuffer.ppo.rewards import ReturnRules
from evopuffer.ppo.update import update
from evopuffer.run.devices import shares_across_processes, updates_on_device
from evopuffer.run.distributed import Cluster, exchange_trajectories
from evopuffer.seeding import Stream
from evopuffer.storage.state import RunState

if TYPE_CHECKING:
    from evopuffer.run.device_training import DeviceTraining

# These many inputs are kept for refitting a child's layers. They span the generation, because envs whose episodes are
# equally long stay in step, and one rollout then shows only one phase of an episode.
_CALIBRATION_SAMPLES = 2048
_CALIBRATION_IMAGES = 256
# Beyond this many rollouts every other one is dropped, so that memory does not grow with a generation's length.
_CALIBRATION_ROLLOUTS = 128


class Training:
    """With host envs on a CPU, nothing that a member does depends on which process holds it, or with which others."""

    def __init__(
        self,
        config: Config,
        state: RunState,
        engine: Engine,
        vec_env: VecEnv,
        cluster: Cluster,
    ) -> None:
        self._config, self._state, self._cluster = config, state, cluster
        self.engine, engines = engine, engine.engines
        on_gpu = any(engine.device != "cpu" for engine in engines.values())
        self._sharing = cluster if shares_across_processes(config, on_gpu) else Cluster()
        """The processes whose members may learn from each other's steps."""
        self._updates_on_device = updates_on_device(config, vec_env.agent_spec, on_gpu)
        self._on_device: DeviceTraining | None = None
        self._sizes = 0, 0
        self.critic_warm_up_steps = 0.0
        """For this many of the run's steps, only the critics learn."""
        self._engines = engines
        self.vec_env, self._clock = vec_env, vec_env.clock
        self._unchecked_info = bool(config.log.info_keys)
        self.members: Sequence[Member] = ()
        """The members as they were when the generation began. `snapshot` returns them as they are now."""

    def begin_generation(self, members: Sequence[Member], islands: Sequence[Sequence[int]]) -> None:
        """`members` are this process's, and `islands` has the numbers of the members of all of the run's islands."""
        self.members = members
        if not members:
            return
        numbers = self._state.numbers if self._sharing.size > 1 else [member.number for member in members]
        if self._sizes != (sizes := (len(members), len(numbers))):
            self._sizes, self.collector = sizes, self._new_collector(*sizes)
        self.policies = load_policies(self._engines, members)
        self._ppo_configs = [self._config.ppo.with_genes(member.genes) for member in members]
        self._sources = {
            group: [
                tuple(numbers.index(n) for n in peers if n in numbers)
                for number in numbers
                for peers in islands
                if number in peers
            ]
            if self._config.pools
            else []
            for group, policy in self.policies.items()
        }
        for group, policy in self.policies.items():
            policy.return_rules = self._state.statistics_of(group).rules(self._config.ppo)
        if self._on_device:
            policy, sources = self.policies[SINGLE_AGENT_GROUP], self._sources[SINGLE_AGENT_GROUP]
            self._on_device.ppo.load(policy, self._ppo_configs, sources)
        self._calibration, self.has_reward = _CalibrationBuffer(), False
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
                self.collector.collect(self.policies, self._rngs)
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
            self.has_reward = self.has_reward or self.collector.has_reward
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
        policy = self.policies[group]
        policy.return_rules = rules
        if is_rescaled:
            policy.return_moments = [moments and replace(moments, count=0) for moments in policy.return_moments]
        if self._on_device:
            self._on_device.ppo.follow_return_rules(is_rescaled)
        elif is_rescaled:
            self.collector.rollouts[group].discounted_returns.clear()

    def snapshot(self) -> tuple[list[Member], dict[int, CalibrationBatches]]:
        """Return the members as they now are, and inputs that each has seen in this generation."""
        if not self.members:
            return [], {}
        networks = {group: policy.engine.unload() for group, policy in self.policies.items()}
        members = []
        for p, member in enumerate(self.members):
            models = {}
            for group, policy in self.policies.items():
                returns, offset = policy.return_moments[p], policy.return_rules.rewards.value_offset
                returns = returns and replace(returns, value_offset=offset(self._ppo_configs[p].gamma))
                models[group] = Model(networks[group][p], policy.observation_moments[p], returns)
            tensors = (tensor for model in models.values() for tensor in model.network.weights.values())
            is_finite = all(np.isfinite(tensor).all() for tensor in tensors)
            members.append(replace(member, models=models, diverged=self.has_diverged(p) or not is_finite))
        return members, {member.number: self._calibration.batches(p) for p, member in enumerate(members)}

    def rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        rollout = self._state.unfinished.done if self._state.unfinished else 0
        return seeding.generator(self._config.train.seed, stream, self._state.generation, member, rollout)

    def _update_those_due(self, time: int, progress: float) -> None:
        """Update the members whose horizon divides `time`, on that many of the latest steps."""
        state = self._state
        is_frozen = state.trained_steps < self.critic_warm_up_steps
        with self._clock.timing("learning"):
            if self._on_device:
                sources = self._sources[SINGLE_AGENT_GROUP]
                updates = [self._on_device.update(sources, progress, self._rngs[0], is_frozen)]
            else:
                due = [horizon for horizon in self._config.horizons if time % horizon == 0]
                updates = [self._update_on_host(g, h, progress, is_frozen) for h in due for g in self.policies]
        for results in updates:
            self._statistic_sums += [np.append(result.steps, result.totals) for result in results]
        turn = state.generation + (state.unfinished.done if state.unfinished else 0)
        for rollout in self.collector.rollouts.values() if self._config.pools else ():
            rollout.noise_correlations *= [
                explores_in_turn(rollout.width, turn + member.number) for member in self.members
            ]

    def _update_on_host(self, group: str, horizon: int, progress: float, is_frozen: bool) -> list[Update]:
        policy, rollout, others = self.policies[group], self.collector.latest(horizon)[group], []
        configs = [config if config.horizon == horizon else None for config in self._ppo_configs]
        if sources := self._sources[group]:
            others = exchange_trajectories(self._sharing, [rollout.trajectory(p) for p in range(len(policy))], sources)
        if not self._config.pools:
            return update(policy, rollout, configs, progress, self._rngs, shared=others, freezes_actors=is_frozen)
        rngs = [
            self.rng(Stream.POOLED_UPDATE, member.number if searched_genes(self._config) else 0)
            for member in self.members
        ]
        return update(policy, rollout, configs, progress, rngs, pooled=others, freezes_actors=is_frozen)

    def explained_variance(self, position: int) -> float:
        return fmean(policy.explained_variances[position].value for policy in self.policies.values())

    def has_diverged(self, position: int) -> bool:
        return any(policy.diverged[position] for policy in self.policies.values())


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
