"""An Optuna sweep of single agents: the same PPO, ranges, steps and final pick as a population has.

The first trial has the config's values, as member 0 does. Trials run one after another, and the median pruner stops
those that lag, so that the steps saved go to further trials.
"""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import optuna
from threadpoolctl import threadpool_limits

from evopuffer.config.genes import Gene
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config
from evopuffer.envs.lookup import find_adapters
from evopuffer.envs.vec_env import RankSlice, VecEnv
from evopuffer.networks.member import Member
from evopuffer.networks.spec import templates_for
from evopuffer.pbt.fitness import Fitness
from evopuffer.pbt.genes import configured_genes, searched_genes
from evopuffer.pbt.strategies import strategy_for
from evopuffer.run.budget import FINALISTS, Budget, EpisodeQuota
from evopuffer.run.distributed import Cluster
from evopuffer.run.rank_trainer import RankTrainer
from evopuffer.run.setup import open_engines
from evopuffer.run.state import RunState
from evopuffer.seeding import Stream

# The budget is that of this many whole trials. With pruning, more are begun.
WHOLE_TRIALS = 5
REPORTS = 8
"""How many times a whole trial reports its fitness to the pruner."""


class Sweep:
    def __init__(self, config: Config, trainer: RankTrainer, budget: Budget, initial: Member) -> None:
        self._config, self._trainer, self._budget, self._initial = config, trainer, budget, initial
        self._run_state = budget.run_state
        self._top_up = budget.for_fitness(1)
        self._rollouts = max(budget.spare_steps(FINALISTS) // (WHOLE_TRIALS * config.rollout_steps), 1)

    def run(self) -> tuple[float, int]:
        """Return the winner's score, and the steps that the search took."""
        config = self._config
        # Optuna's defaults would sample 10 trials at random and prune none of the first 5: more than the budget holds.
        study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=3, multivariate=True, seed=config.train.seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=3),
        )
        genes = searched_genes(config)
        study.enqueue_trial({name: _flipped(genes[name], value) for name, value in configured_genes(config).items()})
        trained: list[tuple[float, Member]] = []
        while self._can_afford_a_rollout():
            trial = study.ask()
            drawn = {name: _suggest(trial, name, gene) for name, gene in genes.items()}
            fitness, member, is_whole = self._train(trial, replace(self._initial, number=trial.number, genes=drawn))
            if is_whole:
                study.tell(trial, fitness)
            else:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
            trained += [] if member.diverged else [(fitness, member)]
        return self._score([member for _, member in sorted(trained, key=lambda pair: -pair[0])[:FINALISTS]])

    def _train(self, trial: optuna.Trial, member: Member) -> tuple[float, Member, bool]:
        """Return the trial's last fitness, the member as it then was, and whether the trial ran to its end."""
        trainer, run_state, cap, done = self._trainer, self._run_state, self._budget.episode_cap, 0
        fitness = Fitness.of([])
        while done < self._rollouts and self._can_afford_a_rollout():
            trainer.begin_generation([member])
            trainer.restart([] if done else [member.number])
            # As in a population, a report waits for training episodes rather than spend steps on evaluation.
            due = math.ceil((done * REPORTS // self._rollouts + 1) * self._rollouts / REPORTS)
            while (
                done < self._rollouts and (done < due or trainer.awaits_episodes(cap)) and self._can_afford_a_rollout()
            ):
                # The counter is what gives each rollout its own random stream.
                run_state.generation += 1
                trainer.collect(done / self._rollouts)
                run_state.trained_steps += trainer.update(done / self._rollouts, self._rollouts)[member.number][1]
                done += 1
            (member,), _ = trainer.snapshot()
            measured = trainer.measure([member], self._top_up, cap)[member.number]
            fitness = Fitness.of(measured.scores)
            run_state.evaluated_steps += measured.evaluation_steps
            if member.diverged:
                break
            trial.report(fitness.mean, done * REPORTS // self._rollouts)
            if done < self._rollouts and trial.should_prune():
                break
        return fitness.mean, member, done == self._rollouts and not member.diverged

    def _can_afford_a_rollout(self) -> bool:
        needed = self._config.rollout_steps + self._top_up.steps
        return self._budget.spare_steps(FINALISTS) >= needed

    def _score(self, finalists: list[Member]) -> tuple[float, int]:
        trainer, budget = self._trainer, self._budget
        picks = [trainer.evaluate([member], budget.pick(FINALISTS), Stream.PICK)[member.number] for member in finalists]
        winner = finalists[max(range(len(picks)), key=lambda place: Fitness.of(picks[place].returns).mean)]
        quota = EpisodeQuota(self._config.fitness.score_episodes, budget.score_cap)
        score = Fitness.of(trainer.evaluate([winner], quota, Stream.SCORE)[winner.number].returns).mean
        return score, self._run_state.steps + sum(pick.steps for pick in picks)


def sweep(config: Config) -> tuple[float, int, float]:
    """Return the winner's score, and the steps and seconds that the search took."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    config = load_config(config, {("population",): {"size": 1}, ("evolution", "strategy"): "random_search"})
    adapters, cluster, run_state = find_adapters(config), Cluster(), RunState(numbers=[0])
    templates = templates_for(config.network, adapters.training.agent_spec)
    budget = Budget(config, (adapters.training.time_limit, adapters.evaluation.time_limit), run_state)
    with (
        threadpool_limits(1, "blas"),
        open_engines(config.train, 1, cluster, templates) as engines,
        closing(VecEnv(config, adapters, RankSlice(range(1), 1), 1)) as vec_env,
    ):
        (initial,) = strategy_for(config).initial_population(adapters.training.agent_spec, templates)
        # The finalists are evaluated only after all training, so one set of engines serves both.
        trainer = RankTrainer(config, run_state, engines, engines, vec_env, cluster)
        return *Sweep(config, trainer, budget, initial).run(), round(vec_env.clock.seconds, 2)


def _suggest(trial: optuna.Trial, name: str, gene: Gene) -> Any:
    if gene.choices:
        return trial.suggest_categorical(name, gene.choices)
    if isinstance(gene.min, int):
        return trial.suggest_int(name, gene.min, int(gene.max), log=gene.scale == "log")
    low, high = sorted([_flipped(gene, gene.min), _flipped(gene, gene.max)])
    return _flipped(gene, trial.suggest_float(name, low, high, log=gene.scale != "linear"))


def _flipped(gene: Gene, value: float) -> float:
    """Optuna has no 1-x scale, so it is given 1 - x. This is its own inverse."""
    return 1 - value if gene.scale == "1-x" else value
