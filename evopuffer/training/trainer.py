"""The generation loop: [rollout, update] x k, fitness, selection; and at the end, the winner."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from evopuffer import seeding
from evopuffer.config.schema import Config
from evopuffer.engines.choice import choose_engine
from evopuffer.engines.protocol import STATISTICS, Engine, Settings, Update
from evopuffer.errors import EvopufferError
from evopuffer.evolution.founders import founders
from evopuffer.evolution.mutation import Birth, make_child
from evopuffer.evolution.selection import Fitness, plan_generation, ranking
from evopuffer.policy.member import SOLE_GROUP
from evopuffer.seeding import Stream
from evopuffer.sources.batch import EnvSource
from evopuffer.training import events
from evopuffer.training.budget import Budget
from evopuffer.training.cohort import Cohort
from evopuffer.training.collection import Collector
from evopuffer.training.evaluation import evaluate
from evopuffer.training.learning import learn, settings_at
from evopuffer.training.memory import check_memory
from evopuffer.training.simulation import Simulation

# Observations kept for refitting a child's layers. They span the generation, because envs whose episodes are
# equally long stay in step, and one rollout then shows only one phase of an episode.
_SURGERY_SAMPLES = 2048


class Trainer:
    def __init__(
        self, config: Config, source: EnvSource, budget: Budget, engine: Engine, simulation: Simulation
    ) -> None:
        self._config = config
        self._budget = budget
        self._engine = engine
        self._simulation = simulation
        self._generation = 0
        self._births = 0
        self._members = founders(config, source)
        self._collector = Collector(simulation, len(self._members), config)
        self._start_episodes(range(len(self._members)))
        self._started = time.monotonic()

    def run(self, observers: Sequence[events.Observer]) -> events.Finish:
        for observer in observers:
            observer.on_start(events.Start(self._engine.name, self._simulation.workers))
        while True:
            generation = self._train_generation(observers)
            for observer in observers:
                observer.on_generation(generation)
            fitness = {report.member.number: report.fitness for report in generation.members}
            if not any(each.known for each in fitness.values()):
                raise EvopufferError(
                    f"every member diverged in generation {self._generation} (NaN or inf in its update); "
                    "lower ppo.learning_rate, or turn normalization on"
                )
            size = self._budget.next_size(len(self._members))
            if self._budget.rollouts(size) == 0:
                break
            selection = self._select(fitness, size)
            for observer in observers:
                observer.on_selection(selection)
        finish = self._finish(fitness)
        for observer in observers:
            observer.on_finish(finish)
        return finish

    def _train_generation(self, observers: Sequence[events.Observer]) -> events.Generation:
        self._generation += 1
        config, budget = self._config, self._budget
        cohort = Cohort(self._engine, self._members)
        rngs = [self._rng(Stream.TRAINING, member.number) for member in self._members]
        rollouts, history, met = budget.rollouts(len(cohort)), [], []
        for _ in range(rollouts):
            settings = [settings_at(member.genes, config.ppo, budget.progress) for member in self._members]
            self._collector.collect(cohort, rngs)
            history.append(learn(cohort, self._collector, settings, rngs))
            met.append(self._collector.observation_sample(-(-_SURGERY_SAMPLES // rollouts)))
            budget.trained += len(cohort) * config.rollout_steps
            for observer in observers:
                observer.on_progress(budget.spent)
        self._members, self._met = cohort.unload(), np.concatenate(met, axis=1)

        measured = self._measure_fitness(cohort, window=rollouts * config.ppo.horizon)
        reports = [
            self._report(p, *measured[p], settings[p], [updates[p] for updates in history]) for p in range(len(cohort))
        ]
        seconds = time.monotonic() - self._started
        return events.Generation(self._generation, budget.spent, budget.evaluated, seconds, reports)

    def _measure_fitness(self, cohort: Cohort, window: int) -> list[tuple[Fitness, int]]:
        """Each member's fitness, and how many evaluation episodes it took."""
        quota, collector = self._budget.top_up(len(cohort)), self._collector
        returns = {
            p: collector.episodes.sample(collector.grid.rows[p], window, self._budget.episode_cap)
            for p, member in enumerate(self._members)
            if not member.diverged
        }
        missing = {p: max(quota.episodes - len(own), 0) for p, own in returns.items()}
        # Sampled, like the training episodes that they stand beside.
        played = evaluate(cohort, self._simulation, missing, quota.cap, self._rng(Stream.TOP_UP), greedy=False)
        self._budget.evaluated += sum(result.steps for result in played.values())
        return [
            (Fitness.of(returns[p] + played[p].returns), missing[p]) if p in returns else (Fitness.of([]), 0)
            for p in range(len(cohort))
        ]

    def _report(
        self, position: int, fitness: Fitness, evaluated: int, settings: Settings, updates: Sequence[Update]
    ) -> events.MemberReport:
        steps = sum(update.steps for update in updates)
        means = np.sum([update.totals for update in updates], axis=0) / (steps or np.nan)
        statistics = dict(zip(STATISTICS, means.tolist(), strict=True))
        return events.MemberReport(self._members[position], fitness, evaluated, settings, steps, statistics)

    def _select(self, fitness: dict[int, Fitness], size: int) -> events.Selection:
        config, before = self._config, self._members
        positions = {member.number: p for p, member in enumerate(before)}
        members, births = {member.number: member for member in before}, []
        if config.evolution.strategy == "tournament":
            plan = plan_generation(fitness, size, config.evolution, self._rng(Stream.SELECTION))
            members = {number: members[number] for number in plan.survivors}
            for number, parent in plan.parents.items():
                seen = {SOLE_GROUP: self._met[positions[parent]]}
                rng = self._rng(Stream.MUTATION, number)
                members[number], mutations = make_child(
                    before[positions[parent]], number, self._births, seen, config, rng
                )
                self._births += 1
                births.append(Birth(self._generation + 1, number, parent, mutations))
        self._members = list(members.values())

        if size < len(before):
            self._collector = Collector(self._simulation, size, config)
        everyone = size < len(before) or config.env.reset_each_generation
        # A child starts afresh, so that no step of its fitness was played by another member.
        self._start_episodes(range(size) if everyone else [positions[birth.member] for birth in births])
        return events.Selection(births, [number for number in positions if number not in members])

    def _start_episodes(self, positions: Iterable[int]) -> None:
        rngs = {p: self._rng(Stream.ENV_SEEDS, self._members[p].number) for p in positions}
        self._collector.restart({p: seeding.env_seeds(rng, self._config.env.num_envs) for p, rng in rngs.items()})

    def _finish(self, fitness: dict[int, Fitness]) -> events.Finish:
        """Pick the winner by greedy episodes, then score it on other seeds, free of the luck that picked it."""
        budget, members = self._budget, {member.number: member for member in self._members}
        ranked = [members[number] for number in ranking(fitness) if fitness[number].known]
        finalists = {}
        if len(ranked) > 1:
            quota = budget.pick(len(self._members))
            episodes = dict.fromkeys(range(len(ranked)), quota.episodes)
            cohort, rng = Cohort(self._engine, ranked), self._rng(Stream.PICK)
            played = evaluate(cohort, self._simulation, episodes, quota.cap, rng, greedy=True)
            budget.evaluated += sum(result.steps for result in played.values())
            finalists = {ranked[p].number: Fitness.of(result.returns) for p, result in played.items()}
        # Of equals, max takes the first, which has the better training fitness.
        winner = members[max(finalists, key=lambda number: finalists[number].mean)] if finalists else ranked[0]

        episodes, rng = {0: self._config.fitness.score_episodes}, self._rng(Stream.SCORE)
        cohort = Cohort(self._engine, [winner])
        score = evaluate(cohort, self._simulation, episodes, budget.episode_cap, rng, greedy=True)[0]
        seconds = time.monotonic() - self._started
        return events.Finish(
            winner,
            finalists,
            Fitness.of(score.returns),
            score.steps,
            score.capped,
            self._generation,
            budget.spent,
            seconds,
        )

    def _rng(self, stream: Stream, member: int = 0) -> np.random.Generator:
        return seeding.generator(self._config.train.seed, stream, self._generation, member)


@contextmanager
def open_trainer(config: Config, source: EnvSource) -> Iterator[Trainer]:
    """Whatever can be wrong with a config or an env's start is raised here, before any training."""
    budget = Budget(config, source.time_limit)
    check_memory(config, source)
    with closing(choose_engine(config.train)) as engine, closing(Simulation(config, source)) as simulation:
        yield Trainer(config, source, budget, engine, simulation)
