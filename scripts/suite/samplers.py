"""Other libraries' hyperparameter searches, behind one interface. Each tries the config's own values first."""

import contextlib
import io
import random
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from evopuffer.config.genes import Gene

Values = Mapping[str, Any]


class Sampler(Protocol):
    def ask(self) -> Values: ...

    def should_prune(self, fitness: float, report: int) -> bool:
        """Take one of a trial's reports on the way, and return whether the trial is to stop."""

    def tell(self, fitness: float, is_whole: bool) -> None: ...


class TPE:
    """Optuna's tree-structured Parzen estimator, with its median pruner."""

    def __init__(self, genes: Mapping[str, Gene], first: Values, seed: int) -> None:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        # Optuna's defaults would sample 10 trials at random and prune none of the first 5: most of the budget.
        self._study = optuna.create_study(
            direction="maximize",
            sampler=optuna.samplers.TPESampler(n_startup_trials=3, multivariate=True, seed=seed),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=3),
        )
        self._genes, self._pruned = genes, optuna.trial.TrialState.PRUNED
        self._study.enqueue_trial({name: _flipped(genes[name], value) for name, value in first.items()})

    def ask(self) -> Values:
        self._trial = self._study.ask()
        return {name: self._suggest(name, gene) for name, gene in self._genes.items()}

    def should_prune(self, fitness: float, report: int) -> bool:
        self._trial.report(fitness, report)
        return self._trial.should_prune()

    def tell(self, fitness: float, is_whole: bool) -> None:
        self._study.tell(self._trial, fitness if is_whole else None, None if is_whole else self._pruned)

    def _suggest(self, name: str, gene: Gene) -> Any:
        if gene.choices:
            return self._trial.suggest_categorical(name, gene.choices)
        if isinstance(gene.min, int):
            return self._trial.suggest_int(name, gene.min, int(gene.max), log=gene.scale == "log")
        low, high = sorted([_flipped(gene, gene.min), _flipped(gene, gene.max)])
        return _flipped(gene, self._trial.suggest_float(name, low, high, log=gene.scale != "linear"))


class Protein:
    """PufferLib's Protein, on its default settings. Every trial has the same steps, and so the same cost."""

    def __init__(self, genes: Mapping[str, Gene], first: Values, seed: int) -> None:
        import pyro
        import torch
        from pufferlib import sweep

        torch.set_num_threads(1)
        # Protein draws from the global generators, and keeps its Gaussian processes' parameters in Pyro's global store.
        for seed_with in (random.seed, np.random.seed, torch.manual_seed):
            seed_with(seed)
        pyro.clear_param_store()
        distributions = {"linear": "uniform", "log": "log_normal", "1-x": "logit_normal"}
        self._choices = {name: gene.choices for name, gene in genes.items() if gene.choices}
        positions = {name: Gene(min=0, max=len(choices) - 1) for name, choices in self._choices.items()}
        spaces = {
            name: {
                "distribution": "int_uniform"
                if name in positions or type(gene.min) is int
                else distributions[gene.scale],
                "min": gene.min,
                "max": gene.max,
                "mean": self._choices[name].index(first[name]) if name in positions else first[name],
                "scale": "auto",
            }
            for name, gene in {**genes, **positions}.items()
        }
        with contextlib.redirect_stdout(io.StringIO()):
            self._search = sweep.Protein({"metric": "fitness", "goal": "maximize", **spaces})

    def ask(self) -> Values:
        with contextlib.redirect_stdout(io.StringIO()):
            self._values, _ = self._search.suggest(None)
        values = {name: value if isinstance(value, int) else float(value) for name, value in self._values.items()}
        return values | {name: choices[int(values[name])] for name, choices in self._choices.items()}

    def should_prune(self, fitness: float, report: int) -> bool:
        return False

    def tell(self, fitness: float, is_whole: bool) -> None:
        if is_whole:
            # Protein's Pareto front is empty if the best two trials tie, so the later one wins.
            self._search.observe(self._values, fitness + 1e-5 * self._search.suggestion_idx, 1.0)


class SameValues:
    """Every trial has the config's values, and only its seed differs."""

    def __init__(self, genes: Mapping[str, Gene], first: Values, seed: int) -> None:
        self._first = first

    def ask(self) -> Values:
        return self._first

    def should_prune(self, fitness: float, report: int) -> bool:
        return False

    def tell(self, fitness: float, is_whole: bool) -> None:
        pass


SAMPLERS: Mapping[str, Callable[[Mapping[str, Gene], Values, int], Sampler]] = {
    "tpe": TPE,
    "protein": Protein,
    "seeds": SameValues,
}


def _flipped(gene: Gene, value: float) -> float:
    """Optuna has no 1-x scale, so it is given 1 - x. This is its own inverse."""
    return 1 - value if gene.scale == "1-x" else value
