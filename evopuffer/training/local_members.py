"""The members that this process holds, with their envs: training them, and measuring them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from evopuffer import seeding
from evopuffer.checkpoint.progress import Progress
from evopuffer.cluster.group import Cluster
from evopuffer.config.schema import Config
from evopuffer.engines.protocol import Engine
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import SOLE_GROUP, Member
from evopuffer.rollout.trail import Trail
from evopuffer.seeding import Stream
from evopuffer.training.budget import Quota
from evopuffer.training.cohort import Cohort
from evopuffer.training.collection import Collector
from evopuffer.training.evaluation import Played, evaluate
from evopuffer.training.experience import Experience
from evopuffer.training.learning import learn
from evopuffer.training.lending import exchange_trails, lender_count
from evopuffer.training.simulation import Simulation

# Observations kept for refitting a child's layers. They span the generation, because envs whose episodes are
# equally long stay in step, and one rollout then shows only one phase of an episode.
_SURGERY_SAMPLES = 2048
_SURGERY_IMAGES = 256


class Measurement(NamedTuple):
    """A member's episodes in one generation. A diverged one has none."""

    scores: list[float]
    gate_scores: list[float]
    evaluation_episodes: int
    evaluation_steps: int


class LocalMembers:
    """Nothing that a member does depends on which process holds it, or on which others that process holds."""

    def __init__(
        self, config: Config, progress: Progress, engine: Engine, simulation: Simulation, cluster: Cluster
    ) -> None:
        self._cluster = cluster
        self._config = config
        self._progress = progress
        self._engine = engine
        self._simulation = simulation
        self._collector: Collector | None = None

    def begin_generation(self, members: Sequence[Member]) -> None:
        self._cohort = Cohort(self._engine, members)
        self._ppos = [self._config.ppo.with_genes(member.genes) for member in members]
        self._met: list[list[Inputs]] = []
        if self._collector is None or len(self._collector.grid.rows) != len(members):
            self._collector = Collector(self._simulation, len(members), self._config)
        for episodes in self._collector.episodes:
            episodes.begin_generation()
        self._simulation.set_stage(self._progress.stage)

    def restart(self, numbers: Collection[int]) -> None:
        """These members get new episodes; the rest must be at the positions where they were."""
        assert self._collector is not None
        self._collector.restart(
            {
                p: seeding.env_seeds(self._rng(Stream.ENV_SEEDS, member.number), self._collector.grid.rows.shape[1])
                for p, member in enumerate(self._cohort.members)
                if member.number in numbers
            }
        )

    @property
    def worker_restarts(self) -> int:
        return self._simulation.restarts

    def train_rollout(self, share: float, rollouts: int) -> dict[int, tuple[NDArray[np.float64], int]]:
        """One of about `rollouts` in the generation, at that share of the schedules.

        For each member: its gradient steps followed by its statistics' sums, and how many env steps it really took.
        """
        assert self._collector is not None
        members, collector, progress = self._cohort.members, self._collector, self._progress
        rngs, horizons = [self._rng(Stream.TRAINING, member.number) for member in members], self._config.horizons
        tallies = []
        for time in range(horizons[0], horizons[-1] + 1, horizons[0]):
            with progress.timing("env"):
                collector.collect(self._cohort, rngs)
            progress.profile["env"] -= collector.inference_seconds
            progress.profile["inference"] += collector.inference_seconds
            with progress.timing("learning"):
                tallies += [self._learn(collector.latest(each), share, rngs) for each in horizons if time % each == 0]
        with progress.timing("learning"):
            whole = collector.latest(horizons[-1])
            # A limit on time may end the generation long before its planned rollouts.
            spread = min(rollouts, 4 * (len(self._met) + 1))
            count = -(-(_SURGERY_IMAGES if whole.rollout.planes.size else _SURGERY_SAMPLES) // spread)
            self._met.append([whole.inputs_sample(p, count) for p in range(len(members))])
        totals = np.sum(tallies, axis=0)
        return {member.number: (totals[p], int(whole.real_steps(p).sum())) for p, member in enumerate(members)}

    def awaits_episodes(self, longest: int) -> bool:
        """Whether some member has no training episodes to be judged on, and may yet get them."""
        assert self._collector is not None
        episodes = self._collector.episodes[0]
        return any(
            not (diverged or episodes.has_overlong(rows, longest) or episodes.sample(rows, longest))
            for rows, diverged in zip(self._collector.grid.rows, self._cohort.diverged, strict=True)
        )

    def snapshot(self) -> tuple[list[Member], dict[int, Inputs]]:
        """The members as they now are, and observations that each has met in this generation."""
        members = self._cohort.unload()
        met = [Inputs._make(map(np.concatenate, zip(*own, strict=True))) for own in zip(*self._met, strict=True)]
        return members, {member.number: own for member, own in zip(members, met, strict=True)}

    def measure(self, members: Sequence[Member], quota: Quota, longest: int) -> dict[int, Measurement]:
        """For each member of a snapshot: its training episodes, topped up or replaced by evaluation episodes."""
        assert self._collector is not None
        collector, simulation, greedy = self._collector, self._simulation, self._config.fitness.source == "evaluation"
        trained = {
            p: [[] if greedy else episodes.sample(collector.grid.rows[p], longest) for episodes in collector.episodes]
            for p, member in enumerate(members)
            if not member.diverged
        }
        missing = {p: max(quota.episodes - len(own[0]), 0) for p, own in trained.items()}
        # A top-up is sampled, like the training episodes that it stands beside.
        grid = simulation.evaluation if greedy else simulation.top_up
        played = evaluate(self._cohort, simulation, grid, missing, quota.cap, self._rng(Stream.TOP_UP), greedy)
        return {member.number: Measurement([], [], 0, 0) for member in members} | {
            members[p].number: Measurement(
                trained[p][0] + each.returns, trained[p][-1] + each.gate_scores, len(each.returns), each.steps
            )
            for p, each in played.items()
        }

    def play_greedily(
        self, members: Sequence[Member], quota: Quota, stream: Stream, wave: int = 0
    ) -> dict[int, Played]:
        """Each `wave` of a stream has seeds of its own."""
        cohort, episodes = Cohort(self._engine, members), dict.fromkeys(range(len(members)), quota.episodes)
        simulation, rng = self._simulation, self._rng(stream, wave)
        played = evaluate(cohort, simulation, simulation.evaluation, episodes, quota.cap, rng, greedy=True)
        return {members[p].number: each for p, each in played.items()}

    def _learn(self, experience: Experience, share: float, rngs: Sequence[np.random.Generator]) -> NDArray[np.float64]:
        """Update the members whose horizon the experience has."""
        cohort, rollout, size = self._cohort, experience.rollout, len(self._progress.numbers)
        lent: list[Trail] = []
        if lenders := lender_count(self._config, cohort.members[0].learners[SOLE_GROUP].network.spec, size):
            own = [Trail.of(rollout, experience.columns(p)) for p in range(len(cohort))]
            lent = exchange_trails(self._cluster, own, size, lenders)
        due = [ppo if ppo.horizon == rollout.horizon else None for ppo in self._ppos]
        return np.array(
            [np.append(each.steps, each.totals) for each in learn(cohort, experience, due, share, rngs, lent)]
        )

    def _rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        unfinished = self._progress.unfinished
        rollout = unfinished.done if unfinished else 0
        return seeding.generator(self._config.train.seed, stream, self._progress.generation, member, rollout)
