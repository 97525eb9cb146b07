"""The methods that the suite compares, and how a run of one is made and scored."""

import math
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

import evopuffer
from evopuffer.callbacks import Callback, Control, Generation, Update
from evopuffer.config.changes import by_key_path
from evopuffer.config.loading import load_config
from evopuffer.config.ppo import PLAIN_NETWORK, PLAIN_PPO
from evopuffer.config.resolver import resolve
from evopuffer.config.schema import Config
from evopuffer.config.values import schedule_ends

from .results import Curve
from .tasks import TASKS, Task


@dataclass(frozen=True)
class Method:
    label: str
    settings: Mapping[str, Any] = field(default_factory=dict)
    budget: float = 1
    """The method gets this many times the task's steps."""
    budget_by_env: Mapping[str, float] = field(default_factory=dict)
    rate_factor: float = 1
    """The config's learning rate is this many times the default."""
    knows_recipe: bool = False
    patches: Mapping[str, Any] = field(default_factory=dict)
    """Names in the package, each with what replaces it during the run."""


ONE_AGENT: dict[str, Any] = {"population.size": 1}

PLAIN_DEFAULTS = PLAIN_PPO | {
    "learning_rate": (2e-3, 0.0),
    "horizon": 128,
    "minibatch_size": 128,
    "epochs": 6,
    "entropy_coef": 1e-3,
    "target_kl": 0.05,
}
"""Plain PPO, with the values that did best for it."""

_PLAIN = {
    f"{section}.{name}": value
    for section, settings in {"ppo": PLAIN_DEFAULTS, "network": PLAIN_NETWORK}.items()
    for name, value in settings.items()
}

# On one thread, the population takes this many times one agent's CPU seconds. The largest are with a Q-critic.
_POPULATION_SECONDS = {
    "CartPole": 3.6,
    "MountainCar": 3.9,
    "FrozenLake8x8": 3.4,
    "BallInCup": 12.6,
    "DoublePendulum": 1.9,
    "Reacher": 5.5,
    "Swimmer": 8.1,
    "Walker2d": 1.5,
    "NoisyCartPole": 2.4,
    "RepeatFirst": 3.3,
    "HiddenLander": 2.1,
    "FastAcrobot": 1.6,
    "Umbrella": 2.1,
    "SparseSwingup": 19.0,
}
_TIMED_BUDGETS = {TASKS[name].env: factor for name, factor in _POPULATION_SECONDS.items()}

SINGLE = "single"
METHODS = {
    SINGLE: Method("one agent", ONE_AGENT),
    "timed": Method("one agent, for the population's seconds", ONE_AGENT, budget=2, budget_by_env=_TIMED_BUDGETS),
    "known": Method("one agent on the task's recipe, for half the steps", ONE_AGENT, budget=0.5, knows_recipe=True),
    "plain": Method("one agent on plain PPO", ONE_AGENT | _PLAIN),
    "population": Method("the default population"),
    "copies": Method("copies, but no mutation", {"evolution.gene_rate": 0, "evolution.architecture.rate": 0}),
    "separate": Method("a population without pooling", {"evolution.pooling": False}),
    "slow": Method("the population, from a rate 30 times too small", rate_factor=1 / 30),
    "fast": Method("the population, from a rate 30 times too large", rate_factor=30),
    "myopic": Method("the population, from gamma 0.8", {"ppo.gamma": 0.8}),
    "narrow": Method("the population, from one layer of 4 units", {"network.hidden": [4]}),
    "small": Method("the population, from one layer of 16 units", {"network.hidden": [16]}),
    "random": Method("random search", {"evolution.strategy": "random_search"}),
    "tpe": Method("Optuna TPE with pruning, 5 times the steps"),
    "protein": Method("Protein, 5 times the steps"),
    "seeds": Method("the best of 5 seeds of one agent"),
}


def config_for(task: Task, method: Method, seed: int) -> Config:
    """Each run gets one core, so that runs side by side do not disturb each other."""
    settings = {
        "env.id": task.env,
        "env.workers": 0,
        "train.threads": 1,
        "train.seed": seed,
        "train.total_steps": round(task.steps * method.budget_by_env.get(task.env, method.budget)),
        "train.checkpoint_every": 1000,
        "fitness.score_episodes": 1 if task.scored_on else task.episodes,
        **task.settings,
        **(task.recipe if method.knows_recipe else {}),
        **method.settings,
    }
    config = load_config({}, by_key_path(settings))
    rate = schedule_ends(resolve(config).ppo.learning_rate)[0] * method.rate_factor
    return config if method.rate_factor == 1 else load_config(config, {("ppo", "learning_rate"): [rate, 0]})


class _CurveRecorder(Callback):
    """Times a run in CPU seconds from its first update, so that other work on the machine does not count."""

    def __init__(self) -> None:
        self.curve: list[list[float]] = []
        self._start: float | None = None

    def on_update(self, update: Update, control: Control) -> None:
        self._start = self._start or time.process_time()

    def on_generation(self, generation: Generation, control: Control) -> None:
        assert self._start is not None
        best = max(member.fitness for member in generation.members if math.isfinite(member.fitness))
        self.curve.append([generation.steps, round(time.process_time() - self._start, 2), round(best, 2)])


def train(config: Config, task: Task) -> tuple[float, int, float, Curve]:
    """Return the winner's score, and the steps, CPU seconds and learning curve of the training that led to it."""
    recorder = _CurveRecorder()
    with tempfile.TemporaryDirectory() as folder:
        result = evopuffer.train(load_config(config, {("train", "run_dir"): folder}), callbacks=[recorder], quiet=True)
        score = (
            _score_on(task.scored_on, evopuffer.load_policy(folder), task.episodes) if task.scored_on else result.score
        )
    return score, result.steps, recorder.curve[-1][1], recorder.curve


def _score_on(env_id: str, policy: evopuffer.Policy, episodes: int) -> float:
    """Return the mean greedy return in a plain Gymnasium loop, which shares no code with the trainer's envs."""
    total = 0.0
    with gymnasium.make(env_id) as env:
        for seed in range(episodes):
            observation, ended = env.reset(seed=seed)[0], False
            policy.reset()
            while not ended:
                observation, reward, terminated, truncated, _ = env.step(policy.act(observation))
                total, ended = total + float(reward), terminated or truncated
    return total / episodes
