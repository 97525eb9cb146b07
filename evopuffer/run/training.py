"""Trains the islands of one process. Their envs step together, and then each island learns from its own steps."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.curriculum.ranges import Ranges
from evopuffer.curriculum.reviews import review_odds
from evopuffer.envs.spaces.agents import SINGLE_AGENT_GROUP
from evopuffer.envs.vec_env import VecEnv
from evopuffer.errors import warn
from evopuffer.learners.engine import Engine
from evopuffer.networks.member import Member
from evopuffer.pbt.genes import varying_genes
from evopuffer.pbt.mutation import CalibrationBatches
from evopuffer.pbt.recipes import Q_CRITIC
from evopuffer.pbt.search import tries_recipes
from evopuffer.ppo.collect import Collector
from evopuffer.ppo.env_statistics import EnvStatistics, RolloutSummary
from evopuffer.ppo.learner import UpdateOptions
from evopuffer.ppo.objective import STATISTICS
from evopuffer.ppo.replay import QOptions, Replay, ReplayView, steps_of
from evopuffer.ppo.rewards import RewardTransform
from evopuffer.ppo.rollout import Trajectory, side_by_side
from evopuffer.run.cluster import Cluster
from evopuffer.run.distributed import exchange_trajectories
from evopuffer.run.island import QIsland, TrainingIsland
from evopuffer.run.samples import CalibrationBuffer, RecentSteps
from evopuffer.seeding import Stream
from evopuffer.storage.state import RunState


class Training:
    """With host envs on a CPU, nothing that a member does depends on which process holds it, or with which others.

    A position here counts the members of this process.
    """

    def __init__(self, config: Config, state: RunState, engine: Engine, vec_env: VecEnv, cluster: Cluster) -> None:
        self._config, self._state, self._cluster = config, state, cluster
        self.engine, self.vec_env, self._clock = engine, vec_env, vec_env.clock
        self.critic_warm_up_steps = 0.0
        """For this many of the run's steps, only the critics learn."""
        self.replay: Replay | None = None
        """A run that may use a Q-critic has one. Every process with members holds the same steps in it."""
        self.members: Sequence[Member] = ()
        """The members as they were when the generation began. `snapshot` returns them as they are now."""
        self._islands: list[tuple[TrainingIsland, list[int]]] = []
        """Each island, with the positions of its members."""
        has_images = vec_env.agent_spec.has_images
        self.keeps_recent_steps = tries_recipes(config) and not (has_images or config.env.is_on_device)
        self._unchecked_info = bool(config.log.info_keys)

    @cached_property
    def collector(self) -> Collector:
        return self.engine.collector(self.vec_env)

    @property
    def review_odds(self) -> list[float]:
        """The probability that a training episode is on each earlier stage of the curriculum."""
        state = self._state
        odds = review_odds(self._config.curriculum, state.stage, state.gate, state.success_rates)
        return odds if self.vec_env.takes_variants else []

    @property
    def keeps_replay(self) -> bool:
        """Whether an island has a Q-critic, or the search may yet try one. It does not where episodes terminate."""
        search = self._state.search
        if self._config.q_critic.alone or any(island.has_q_critic for island in search.islands):
            return True
        # After a tie in which neither island found a reward, it is tried again if a novelty bonus finds one.
        has_lost = any(own.changes == Q_CRITIC and own.fitness != own.older_fitness for own in search.results)
        has_terminated = self._state.statistics_of(SINGLE_AGENT_GROUP).rewards.has_terminated
        return self.replay is not None and not (has_lost or has_terminated)

    @property
    def replay_view(self) -> ReplayView | None:
        return ReplayView(self.replay, self.replay.start, self.replay.end) if self.replay else None

    def begin_generation(self, members: Sequence[Member], islands: Sequence[Sequence[int]]) -> None:
        """`members` are this process's, and `islands` has the numbers of the members of all of the run's islands."""
        previous, self.members = self.members, members
        if not members:
            return
        numbers, own = self._state.numbers, self._cluster.positions(self._cluster.rank)
        self._sources = [[numbers.index(number) for number in island] for island in islands]
        if not self._config.evolution.share_across_processes:
            self._sources = [[source for source in island if source in own] for island in self._sources]
        unchanged = {
            tuple(island.sources): island
            for island, positions in self._islands
            if members[positions[0]].specs == previous[positions[0]].specs
        }
        self._islands = []
        for sources in self._sources:
            if positions := [source - own.start for source in sources if source in own]:
                held = [members[position] for position in positions]
                has_q_critic = self._config.q_critic.alone or self._state.search.island_of(held[0].number).has_q_critic
                kind, island = QIsland if has_q_critic else TrainingIsland, unchanged.get(tuple(sources))
                if type(island) is not kind:
                    island = kind(self.engine, sources, held, len(members))
                island.begin_generation(held, self._config.ppo)
                self._islands.append((island, positions))
        self._places = {p: (island, i) for island, positions in self._islands for i, p in enumerate(positions)}
        by_island = [positions for _, positions in self._islands]
        self.policies = {
            group: self.engine.policy([island.learners[group] for island, _ in self._islands], by_island)
            for group in self.vec_env.agent_spec.codecs
        }
        self._calibration, self.has_reward = CalibrationBuffer(), False
        self._recent_steps = RecentSteps(self._config.horizons[-1])
        self.collector.episodes.begin_generation()
        self._set_stage()
        own_islands = [self._state.search.island_of(member.number) for member in members]
        self.vec_env.env_genes = [own_island.env_genes for own_island in own_islands]
        if penalties := self.collector.penalties:
            for rows, own_island in zip(self.collector.index_map.rows, own_islands, strict=True):
                penalties.set_multipliers(rows, own_island.multiplier_values)

    def reset_envs(self, numbers: Collection[int]) -> None:
        """Start the members of some islands on new episodes. A challenger gets the seeds of the older island."""
        rows, search = self.collector.index_map.rows.shape[1], self._state.search
        seeds = {
            p: seeding.env_seeds(self.rng(Stream.ENV_SEEDS, search.counterpart(member.number)), rows)
            for p, member in enumerate(self.members)
            if member.number in numbers
        }
        self.collector.reset_envs(seeds)
        for position in seeds:
            self._places[position][0].forget_episodes()

    def collect(self, progress: float) -> None:
        """Take one rollout. Islands whose horizon is shorter than the longest are also updated along the way."""
        horizons, profile = self._config.horizons, self._clock.profile
        rngs = [self.rng(Stream.TRAINING, member.number) for member in self.members]
        # Errors that an island's members do not share cancel when their actors are averaged. With no gene to search,
        # they shuffle alike and are exactly one agent, which is the control for pooling itself.
        shufflers = [member.number for member in self.members]
        if not varying_genes(self._config):
            shufflers = [self._state.numbers[self._places[p][0].sources[0]] for p in range(len(self.members))]
        self._update_rngs = [self.rng(Stream.POOLED_UPDATE, number) for number in shufflers]
        self._statistic_sums = np.zeros((len(self.members), 1 + len(STATISTICS)))
        for time in range(horizons[0], horizons[-1] + 1, horizons[0]):
            self.collector.inference_seconds = 0.0
            with self._clock.timing("env"):
                self.collector.collect(self.policies, rngs)
            profile["env"] -= self.collector.inference_seconds
            profile["inference"] += self.collector.inference_seconds
            if time < horizons[-1]:
                self._update_islands(time, progress)
        if self._unchecked_info:
            self._check_info_keys()

    def update(self, progress: float, planned_rollouts: int) -> dict[int, tuple[list[float], int]]:
        """Learn from the rollout. Return each member's gradient steps and sums of STATISTICS, and its env steps."""
        self._update_islands(self._config.horizons[-1], progress)
        with self._clock.timing("learning"):
            if self.replay and self.keeps_replay:
                self._learn_from_replay(self.replay, progress)
            elif self.replay:
                self.replay.clear()
            self.has_reward = self.has_reward or self.collector.has_reward
            self._calibration.add(self.collector, planned_rollouts)
            if self.keeps_recent_steps:
                for position, member in enumerate(self.members):
                    self._recent_steps.add(self.collector, position, member.specs)
        return {
            member.number: (self._statistic_sums[p].tolist(), self.collector.steps_taken(p))
            for p, member in enumerate(self.members)
        }

    def add_env_statistics(self, statistics: dict[str, EnvStatistics]) -> None:
        """Add every process's rollout to `statistics`, which the next update then follows. All processes call this."""
        config = self._config
        for group in self.vec_env.agent_spec.codecs:
            own = statistics.setdefault(group, EnvStatistics())
            summary = own.summarize(self.collector, group, config.ppo) if self.members else None
            summaries = [RolloutSummary(*fields) for fields in self._cluster.exchange(summary) if fields]
            has_new_scale = own.add(summaries, config.ppo, config.horizons[-1])
            if config.evolution.env_genes:
                own.has_raw_rewards = False
            elif has_new_scale:
                for island, _ in self._islands:
                    island.learners[group].normalizers.forget_returns()

    def snapshot(self) -> tuple[list[Member], dict[int, CalibrationBatches]]:
        """Return the members as they now are, and inputs that each has seen in this generation."""
        members = sorted((member for island, _ in self._islands for member in island.members()), key=lambda m: m.number)
        return members, {member.number: self._calibration.batches(p, member.specs) for p, member in enumerate(members)}

    def recent_steps(self) -> dict[int, dict[str, Trajectory]]:
        return {member.number: self._recent_steps.joined(p) for p, member in enumerate(self.members)}

    def reward_declines(self) -> dict[int, float]:
        return {member.number: self._recent_steps.reward_decline(p) for p, member in enumerate(self.members)}

    def has_diverged(self, position: int) -> bool:
        island, place = self._places[position]
        return island.has_diverged(place)

    def update_means(self, position: int) -> Mapping[str, float]:
        """Return the means over this generation's updates of a member's explained variance and kept fraction."""
        island, place = self._places[position]
        return island.update_means(place)

    def rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        rollout = self._state.unfinished.done if self._state.unfinished else 0
        return seeding.generator(self._config.train.seed, stream, self._state.generation, member, rollout)

    def _set_stage(self) -> None:
        ranges = Ranges(self._config.curriculum, self._state.range_ends)
        if self.vec_env.set_stage(self._state.stage, ranges.odds or self.review_odds, list(ranges.current.values())):
            self.collector.episodes.variants.is_outdated[:] = True

    def _update_islands(self, time: int, progress: float) -> None:
        """Update the islands whose horizon divides `time`, on that many of the latest steps."""
        with self._clock.timing("learning"):
            for group in self.policies:
                trajectories = {}
                for position, source in enumerate(self._cluster.positions(self._cluster.rank)):
                    horizon = min(self._places[position][0].configs[0].horizon, self._config.horizons[-1])
                    if time % horizon == 0:
                        trajectories[source] = self.collector.trajectory(group, position, time - horizon, time)
                if self._config.evolution.share_across_processes:
                    trajectories |= exchange_trajectories(self._cluster, trajectories, self._sources)
                due = [
                    (island, positions)
                    for island, positions in self._islands
                    if island.sources[0] in trajectories and not isinstance(island, QIsland)
                ]
                costs = [
                    sum(config.passes(island.learners[group].spec.is_mlp) for config in island.configs)
                    for island, _ in due
                ]
                self.engine.map(partial(self._update_island, group, trajectories, progress), due, costs)

    def _update_island(
        self, group: str, by_source: Mapping[int, Trajectory], progress: float, pair: tuple[TrainingIsland, list[int]]
    ) -> None:
        (island, positions), state = pair, self._state
        trajectories = [by_source[source] for source in island.sources]
        rules = state.statistics_of(group).rules(self._config.ppo)
        if self._config.evolution.env_genes:
            # The statistics are of all islands, whose rewards may differ a thousandfold.
            rules = rules._replace(rewards=RewardTransform())
        options = UpdateOptions(
            configs=island.configs,
            rngs=[self._update_rngs[position] for position in positions],
            progress=progress,
            rules=rules,
            frames=self.collector.frames[group],
            freezes_actors=state.trained_steps < self.critic_warm_up_steps,
        )
        self._statistic_sums[positions] += island.update(group, trajectories, options, self._may_wait)
        self._set_noise(group, pair, trajectories, progress)

    def _learn_from_replay(self, replay: Replay, progress: float) -> None:
        """Add every member's rollout to the replay, and update the islands that have a Q-critic."""
        config, state, group = self._config, self._state, SINGLE_AGENT_GROUP
        everyone = range(len(state.numbers))
        by_source = {
            source: self.collector.trajectory(group, position, 0, config.horizons[-1])
            for position, source in enumerate(self._cluster.positions(self._cluster.rank))
        }
        by_source |= exchange_trajectories(self._cluster, by_source, [everyone])
        for source in everyone:
            replay.add(steps_of(by_source[source]))
        # A new Q-critic catches up, as if it had learned from its block's steps all along.
        updates = int(config.q_critic.updates_per_step * replay.end / len(state.search.blocks))
        rules = state.statistics_of(group).rules(config.ppo)
        for island, positions in self._islands:
            if isinstance(island, QIsland):
                numbers = state.search.island_of(self.members[positions[0]].number).members
                trajectories = [by_source[state.numbers.index(number)] for number in numbers]
                rng = self.rng(Stream.POOLED_UPDATE, numbers[0])
                options = QOptions(updates, island.configs[0].gamma, progress, rules, rng)
                self._statistic_sums[positions] += island.learn(side_by_side(trajectories), replay, options)
                self._set_noise(group, (island, positions), trajectories, progress)

    def _set_noise(
        self, group: str, pair: tuple[TrainingIsland, list[int]], trajectories: Sequence[Trajectory], progress: float
    ) -> None:
        (island, positions), state = pair, self._state
        turn = state.generation + (state.unfinished.done if state.unfinished else 0)
        self.collector.noise_correlations[group][positions] = island.noise_correlations(trajectories, progress, turn)

    @property
    def _may_wait(self) -> bool:
        """Whether steps may be kept for a later update. They would be lost if the envs were reset before that."""
        env, generation = self._config.env, self._state.unfinished
        is_last = generation is not None and (generation.done + 1) % generation.rollouts == 0
        return not (is_last and env.resets_between_generations)

    def _check_info_keys(self) -> None:
        """A key that the first episodes lack may be misspelled, or may appear only on a success."""
        if not self.collector.episodes.for_fitness.has_ended_episodes:
            return
        self._unchecked_info = False
        for episodes in (recent for recent in self.collector.episodes.by_info_key.values() if recent.has_no_values):
            warn(f"{episodes.scoring.description}, which no step's info has had yet; it is logged once it appears")
