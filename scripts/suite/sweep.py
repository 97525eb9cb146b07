"""A sweep of single agents, with the same PPO and ranges as a population, and ten times its steps.

Trials run one after another, and each has the population's whole budget. Steps that pruning saves go to further trials.
"""

import math
import time
from contextlib import closing
from dataclasses import replace

from threadpoolctl import threadpool_limits

from evopuffer.config.loading import load_settings
from evopuffer.config.schema import Config
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.learners.engine import Engine
from evopuffer.networks.member import Member
from evopuffer.networks.spec import templates_for
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.genes import configured_genes, searched_genes
from evopuffer.pbt.initial import initial_population
from evopuffer.run.budget import Budget, EpisodeQuota
from evopuffer.run.cluster import Cluster
from evopuffer.run.evaluation import measure_members, play
from evopuffer.run.measuring import FitnessMeter
from evopuffer.run.setup import first_state
from evopuffer.run.training import Training
from evopuffer.seeding import Stream

from .results import Curve
from .samplers import SAMPLERS, Sampler

WHOLE_TRIALS = 10
FINALISTS = 3
REPORTS = 8
"""How many times a whole trial reports its fitness to the pruner."""


class Sweep:
    def __init__(
        self, config: Config, training: Training, meter: FitnessMeter, budget: Budget, initial: Member
    ) -> None:
        self._config, self._training, self._budget, self._initial = config, training, budget, initial
        self._run_state = budget.run_state
        self._start = time.process_time()
        self._top_up = budget.fitness_quota
        self._meter = meter
        self._rollouts = max(budget.total // (WHOLE_TRIALS * config.rollout_steps), 1)

    def run(self, sampler: Sampler) -> tuple[float, int, Curve]:
        """Return the winner's score, the steps that the search took, and the score of the fittest trial over time."""
        trained: list[tuple[float, Member]] = []
        curve, number = [], 0
        while self._can_afford_a_rollout():
            fitness, member, is_whole = self._train(sampler, replace(self._initial, number=number, genes=sampler.ask()))
            sampler.tell(fitness, is_whole)
            number += 1
            if not member.diverged:
                trained = sorted([*trained, (fitness, member)], key=lambda pair: -pair[0])[:FINALISTS]
            if trained and trained[0][1] is member:
                curve.append(self._point(member))
        # As in a population, the episodes of the final pick are outside the budget.
        finalists = [member for _, member in trained]
        quota = EpisodeQuota(self._budget.pick_episodes, self._budget.score_cap)
        picks = [
            play(self._config, self._training, [member], quota, Stream.PICK)[member.number] for member in finalists
        ]
        curve.append(self._point(finalists[max(range(len(picks)), key=lambda i: Fitness.of(picks[i].returns).mean)]))
        return curve[-1][-1], self._run_state.steps, curve

    def _train(self, sampler: Sampler, member: Member) -> tuple[float, Member, bool]:
        """Return the trial's last fitness, the member as it then was, and whether the trial ran to its end."""
        training, run_state, cap, done = self._training, self._run_state, self._budget.episode_cap, 0
        fitness, run_state.env_statistics = Fitness.of([]), {}
        run_state.numbers = [member.number]
        while done < self._rollouts and self._can_afford_a_rollout():
            training.begin_generation([member], [run_state.numbers])
            training.reset_envs([] if done else [member.number])
            # As in a population, a report waits for training episodes rather than spend steps on evaluation.
            due = math.ceil((done * REPORTS // self._rollouts + 1) * self._rollouts / REPORTS)
            while (
                done < self._rollouts and (done < due or self._meter.lacks_episodes()) and self._can_afford_a_rollout()
            ):
                # The counter is what gives each rollout its own random stream.
                run_state.generation += 1
                training.collect(done / self._rollouts)
                run_state.trained_steps += training.update(done / self._rollouts, self._rollouts)[member.number][1]
                training.add_env_statistics(run_state.env_statistics)
                done += 1
            (member,), _ = training.snapshot()
            measured = measure_members(self._config, training, [member], self._top_up, cap)[member.number]
            fitness = Fitness.of(measured.scores)
            run_state.evaluated_steps += measured.evaluation_steps
            if member.diverged:
                break
            if done < self._rollouts and sampler.should_prune(fitness.mean, done * REPORTS // self._rollouts):
                break
        return fitness.mean, member, done == self._rollouts and not member.diverged

    def _can_afford_a_rollout(self) -> bool:
        needed = self._config.rollout_steps + self._top_up.steps
        return self._budget.total - self._run_state.steps >= needed

    def _point(self, member: Member) -> list[float]:
        """Score a trial for the curve. These episodes decide nothing, and are outside the budget."""
        quota = EpisodeQuota(self._config.fitness.score_episodes, self._budget.score_cap)
        score = Fitness.of(
            play(self._config, self._training, [member], quota, Stream.SCORE)[member.number].returns
        ).mean
        return [self._run_state.steps, round(time.process_time() - self._start, 2), score]


def sweep(population: Config, sampler: str) -> tuple[float, int, float, Curve]:
    """Return the winner's score, and the steps, CPU seconds and curve of the search."""
    changes = {
        ("population",): {"size": 1},
        ("evolution",): {"strategy": "random_search", "genes": population.evolution.genes.model_dump()},
        # The defaults that follow the budget are those of one trial.
        ("ppo",): population.ppo.model_dump(),
        ("train", "total_steps"): WHOLE_TRIALS * population.train.total_steps,
    }
    config = load_settings(population, changes)
    adapters, cluster, run_state = find_adapters(config), Cluster(), first_state(config)
    cluster.divide(config.population.islands())
    templates = templates_for(config.network, adapters.training.agent_spec)
    budget = Budget(config, (adapters.training.time_limit, adapters.evaluation.time_limit), run_state)
    with (
        threadpool_limits(1, "blas"),
        closing(Engine(config, templates, 1, "cpu")) as engine,
        closing(VecEnv(config, adapters, RankSlice(range(1), 1), 1)) as vec_env,
    ):
        (initial,) = initial_population(config, adapters.training.agent_spec, templates)
        training = Training(config, run_state, engine, vec_env, cluster)
        meter = FitnessMeter(config, cluster, budget, training, None)
        search = SAMPLERS[sampler](searched_genes(config), configured_genes(config), config.train.seed)
        with vec_env.clock.running():
            score, steps, curve = Sweep(config, training, meter, budget, initial).run(search)
        return score, steps, curve[-1][1], curve
