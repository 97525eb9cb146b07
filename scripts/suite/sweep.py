"""A sweep of single agents over the choices that a population searches, with five times its steps.

Trials run one after another, and each has the population's whole budget. Steps that pruning saves go to further trials.
"""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

import evopuffer
from evopuffer.callbacks import Callback, Control, Episode, Generation
from evopuffer.config.changes import by_key_path
from evopuffer.config.genes import RETURN_HORIZONS, Gene
from evopuffer.config.loading import load_config, load_settings
from evopuffer.config.schema import Config
from evopuffer.pbt.genes import configured_genes, searched_genes
from evopuffer.pbt.recipes import FRAME_STACK

from .methods import ONE_AGENT
from .results import Curve
from .samplers import SAMPLERS, Sampler, Values

WHOLE_TRIALS = 5
_REPORTS = 8
"""How many times a whole trial reports its fitness to the pruner."""

_EXPLORATIONS: dict[str, dict[str, Any]] = {
    "less_noise": {"network.log_std_init": math.log(0.1)},
    "none": {},
    "novelty": {"ppo.novelty_coef": 0.1},
}
# Protein takes only numbers, so each list is in a natural order. More noise is within the range of `entropy_coef`.
_RECIPE_CHOICES: dict[str, list[Any]] = {
    "return_horizon": ["immediate", "short", "none", "long", "episode"],
    "memory": ["none", "frames", "lstm"],
    "action_repeat": [1, 4, 8, 16],
    "exploration": list(_EXPLORATIONS),
}
_NO_RECIPE = {"return_horizon": "none", "memory": "none", "action_repeat": 1, "exploration": "none"}


class _Trial(Callback):
    def __init__(self, sampler: Sampler, steps: int, steps_left: int) -> None:
        self._sampler, self._steps, self._steps_left = sampler, steps, steps_left
        self._reports, self.longest_episode = 0, 0
        self.last_fitness, self.is_whole = math.nan, True

    def on_episode(self, episode: Episode, control: Control) -> None:
        self.longest_episode = max(self.longest_episode, episode.length)

    def on_generation(self, generation: Generation, control: Control) -> None:
        self.last_fitness, reports = generation.members[0].fitness, generation.steps * _REPORTS // self._steps
        is_pruned = self._reports < reports < _REPORTS - 1 and self._sampler.should_prune(self.last_fitness, reports)
        self._reports = reports
        if is_pruned or generation.steps >= self._steps_left:
            self.is_whole = False
            control.stop()


def sweep(population: Config, sampler_name: str) -> tuple[float, int, float, Curve]:
    """Return the winner's score, and the steps, CPU seconds and curve of the search.

    As in a population, the episodes that pick the winner and that score it are outside the budget.
    """
    settings = load_settings(population)
    genes = searched_genes(settings) | {name: Gene(choices=choices) for name, choices in _RECIPE_CHOICES.items()}
    first = {**configured_genes(settings), **_NO_RECIPE}
    sampler, budget = SAMPLERS[sampler_name](genes, first, settings.train.seed), settings.train.total_steps
    steps, longest_episode, best, start = 0, 1, -math.inf, time.process_time()
    curve: list[list[float]] = []
    with tempfile.TemporaryDirectory() as folder:
        while (steps_left := WHOLE_TRIALS * budget - steps) >= budget / _REPORTS:
            run_dir, trial = Path(folder) / str(len(curve)), _Trial(sampler, budget, steps_left)
            changes = _trial_settings(sampler.ask(), settings, longest_episode) | {"train.run_dir": str(run_dir)}
            changes["train.seed"] = settings.train.seed + 1000 * len(curve)
            result = evopuffer.train(load_config(population, by_key_path(changes)), callbacks=[trial], quiet=True)
            sampler.tell(trial.last_fitness, trial.is_whole)
            steps, longest_episode = steps + result.steps, max(longest_episode, trial.longest_episode)
            score = curve[-1][-1] if curve else math.nan
            if result.score > best:
                # The best of several scores is too high, so the one that is reported comes from other episodes.
                best, score = result.score, evopuffer.evaluate(run_dir, settings.fitness.score_episodes).mean
            curve.append([steps, round(time.process_time() - start, 2), score])
    return curve[-1][-1], steps, curve[-1][1], curve


def _trial_settings(values: Values, settings: Config, longest_episode: int) -> dict[str, Any]:
    """A trial keeps to the population's cap on compute, by reusing fewer rollouts."""
    genes = {name: value for name, value in values.items() if name not in _RECIPE_CHOICES}
    genes |= RETURN_HORIZONS.get(values["return_horizon"], {})
    if values["return_horizon"] == "episode":
        genes["horizon"] = max(min(2 * longest_episode, 2048), settings.ppo.horizon)
    is_mlp, hold = values["memory"] != "lstm", values["action_repeat"] if values["memory"] != "lstm" else 1
    most_passes = (settings.evolution.max_cost or math.inf) * settings.ppo.passes(True) * hold
    while genes["reuse_rollouts"] and settings.ppo.with_genes(genes).passes(is_mlp) > most_passes:
        genes["reuse_rollouts"] -= 1
    ppo = settings.ppo.with_genes(genes)
    return {
        **ONE_AGENT,
        **{f"ppo.{name}": getattr(ppo, name) for name in genes},
        **_EXPLORATIONS[values["exploration"]],
        "network.frame_stack": FRAME_STACK if values["memory"] == "frames" else 1,
        "network.recurrent": "none" if is_mlp else "lstm",
        "network.action_repeat": hold,
    }
