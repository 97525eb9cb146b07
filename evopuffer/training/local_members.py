"""The members that this process holds, with their envs: training them, and measuring them."""

from collections.abc import Collection, Sequence

import numpy as np

from evopuffer import seeding
from evopuffer.checkpoint.progress import Progress
from evopuffer.config.schema import Config
from evopuffer.engines.protocol import Engine, Update
from evopuffer.evolution.selection import Fitness
from evopuffer.policy.forward import Inputs
from evopuffer.policy.member import Member
from evopuffer.seeding import Stream
from evopuffer.training.budget import Quota
from evopuffer.training.cohort import Cohort
from evopuffer.training.collection import Collector
from evopuffer.training.evaluation import Played, evaluate
from evopuffer.training.learning import learn, settings_at
from evopuffer.training.simulation import Simulation

# Observations kept for refitting a child's layers. They span the generation, because envs whose episodes are
# equally long stay in step, and one rollout then shows only one phase of an episode.
_SURGERY_SAMPLES = 2048
_SURGERY_IMAGES = 256


class LocalMembers:
    """Nothing that a member does here depends on which others are held with it, or on which process this is."""

    def __init__(self, config: Config, progress: Progress, engine: Engine, simulation: Simulation) -> None:
        self._config = config
        self._progress = progress
        self._engine = engine
        self._simulation = simulation
        self._collector: Collector | None = None

    def begin_generation(self, members: Sequence[Member]) -> None:
        self._cohort = Cohort(self._engine, members)
        self._met: list[list[Inputs]] = []
        if self._collector is None or len(self._collector.grid.rows) != len(members):
            self._collector = Collector(self._simulation, len(members), self._config)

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

    def train_rollout(self, share_spent: float, rollouts: int) -> dict[int, tuple[Update, int]]:
        """One of the generation's `rollouts`. For each member, its update and how many steps it really took."""
        assert self._collector is not None
        members, collector, progress = self._cohort.members, self._collector, self._progress
        rngs = [self._rng(Stream.TRAINING, member.number) for member in members]
        with progress.timing("env"):
            collector.collect(self._cohort, rngs)
        progress.profile["env"] -= collector.inference_seconds
        progress.profile["inference"] += collector.inference_seconds
        with progress.timing("learning"):
            count = -(-(_SURGERY_IMAGES if collector.rollout.planes.size else _SURGERY_SAMPLES) // rollouts)
            self._met.append([collector.inputs_sample(p, count) for p in range(len(members))])
            settings = [settings_at(member.genes, self._config.ppo, share_spent) for member in members]
            updates = learn(self._cohort, collector, settings, rngs, self._config.ppo.sequence_length)
        return {member.number: (updates[p], int(collector.real_steps(p).sum())) for p, member in enumerate(members)}

    def snapshot(self) -> tuple[list[Member], dict[int, Inputs]]:
        """The members as they now are, and observations that each has met in this generation."""
        members = self._cohort.unload()
        met = [Inputs._make(map(np.concatenate, zip(*own, strict=True))) for own in zip(*self._met, strict=True)]
        return members, {member.number: own for member, own in zip(members, met, strict=True)}

    def measure(self, members: Sequence[Member], quota: Quota, longest: int) -> dict[int, tuple[Fitness, Played]]:
        """The fitness of each member of a snapshot, and the evaluation episodes that topped it up."""
        assert self._collector is not None
        window, rows = len(self._met) * self._config.ppo.horizon, self._collector.grid.rows
        returns = {
            p: self._collector.episodes.sample(rows[p], window, longest)
            for p, member in enumerate(members)
            if not member.diverged
        }
        missing = {p: max(quota.episodes - len(own), 0) for p, own in returns.items()}
        # Sampled, like the training episodes that they stand beside.
        simulation, rng = self._simulation, self._rng(Stream.TOP_UP)
        played = evaluate(self._cohort, simulation, simulation.top_up, missing, quota.cap, rng, greedy=False)
        results = {member.number: (Fitness.of([]), Played()) for member in members}
        return results | {
            members[p].number: (Fitness.of(returns[p] + each.returns), each) for p, each in played.items()
        }

    def play_greedily(self, members: Sequence[Member], quota: Quota, stream: Stream) -> dict[int, Played]:
        cohort, episodes = Cohort(self._engine, members), dict.fromkeys(range(len(members)), quota.episodes)
        simulation, rng = self._simulation, self._rng(stream)
        played = evaluate(cohort, simulation, simulation.evaluation, episodes, quota.cap, rng, greedy=True)
        return {members[p].number: each for p, each in played.items()}

    def _rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        unfinished = self._progress.unfinished
        rollout = unfinished.done if unfinished else 0
        return seeding.generator(self._config.train.seed, stream, self._progress.generation, member, rollout)
