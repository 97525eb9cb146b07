"""Turns what was typed into a run's settings. Every default that depends on another setting or on the env is here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

from evopuffer.config.curriculum import RANGE_MOVES
from evopuffer.config.genes import RETURN_HORIZONS, Gene
from evopuffer.config.ppo import HYPERPARAMETERS
from evopuffer.config.q_critic import Q_CRITIC_GAMMA
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS
from evopuffer.config.values import schedule_ends
from evopuffer.errors import ConfigProblems

Values = Mapping[str, Any]
"""Values by their dotted keys."""

_BACKEND_BY_PREFIX = {"tensor": "torch", "vmas": "torch", "gymnax": "jax", "playground": "jax"}

_ISLAND_SIZE = 4
_MEMBERS_WITHOUT_POOLING = 8
# An island's members split as many envs as one agent has.
_ISLAND_ENVS = 8
# A standard error needs two episodes, so each member has at least two envs.
_FEWEST_POOLED_EPISODES = 2
_FEWEST_EPISODES = 4

# A native or device env takes a step in far less time than learning from it does. From this budget on, the defaults
# therefore spend steps to save compute.
_CHEAP_BUDGET = 500_000
_CHEAP_ISLAND_SIZE = 2
_CHEAP_CRITIC_EPOCHS = 2
# Such an env gets one copy for this many steps of the budget, which makes about 1,000 updates.
_STEPS_PER_ENV = 2**15
# These bound the copies. With fewer, most of the time would go to Python, and a CPU gains nothing from more.
_NATIVE_ENVS, _DEVICE_ENVS = (64, 256), (128, 16_384)
_FEWEST_BATCHED_ENVS_OF_A_MEMBER = 8

# A Q-critic takes several times PPO's compute for each step, which pays only where steps are few.
_Q_CRITIC_BUDGET = 300_000

_HORIZON = _MINIBATCH_SIZE = 128
# An island with fewer steps than this needs frequent updates more than it needs precise ones.
_SHORT_RUN_STEPS = 250_000
_SHORT_RUN_HORIZON = _SHORT_RUN_MINIBATCH_SIZE = 64
_LARGE_BATCH_ENVS = 256
_LARGE_BATCH_HORIZON = 32
_LARGE_BATCH_MINIBATCHES = 8
_LARGEST_MINIBATCH = 2**19
# The learning rate is the first number divided by an island's steps, and at most the second.
_RATE, _CHEAP_RATE = (300, 1e-3), (2000, 2e-3)
_LOWEST_RATE = 3e-4

_GENERATIONS, _MOST_GENERATIONS = 20, 1_000_000
# A run gets at least this many times the fewest generations in which it could pass all its stages.
_GATE_CHANCES = 5
# Pooled members drift apart until a generation's end averages them, and then learn less from each other's steps.
_POOLED_GENERATIONS, _MOST_POOLED_ROLLOUTS = 40, 16

# A good policy lies close to its limits, and fewer episodes could not tell on which side.
_CONSTRAINED_PICK_EPISODES = 64

# Env genes may change what a training episode scores without making the policy better: by the reward itself, by an
# easier task, or by a cost on actions, which shrinks their noise. Greedy episodes on the config's env show the policy.
_ENV_GENES: Values = {"fitness.source": "evaluation", "fitness.evaluation_episodes": 16}

# A win or a loss carries less information than a return, so it takes more episodes.
_MATCHES: Values = {"fitness.source": "evaluation", "fitness.evaluation_episodes": 64, "fitness.pick_episodes": 256}
# Self-play circles around an equilibrium unless both of these hold it back. A match rewards the member with the least
# of either, so their ranges end where that is still enough.
_SELF_PLAY_WEIGHTS = {
    "entropy_coef": (0.1, Gene(min=0.07, max=0.2, scale="log")),
    "magnet_coef": (0.5, Gene(min=0.3, max=1, scale="log")),
}


@dataclass(frozen=True)
class EnvFacts:
    """What has been measured on the env. The defaults stand for an env that has not been opened yet."""

    action_scale: float | Literal["auto"] | None = "auto"
    """The scale of a Box's actions, or None for their whole range."""
    envs_per_instance: int = 1
    """An external vector env steps this many envs at once."""
    is_native: bool = False
    """Whether it is a native env with one agent, whose whole rollout is one compiled loop."""
    has_images: bool = False
    has_one_cpu_process: bool = False
    """Whether the run is one process without a GPU. This is measured only with images."""
    has_perfect_information: bool = False
    """This is measured only in competition."""
    steps_in_time: int | None = None
    """If only `train.max_seconds` limits the run, about how many steps it will take."""


_UNMEASURED = EnvFacts()


def resolve(typed: Config, facts: EnvFacts = _UNMEASURED, gpus: int = 1) -> Config:
    """Return the settings of a run, or raise ConfigProblems if they conflict. Without several GPUs, `gpus` is 1.

    Every key of the result counts as typed, so a resumed run keeps the defaults that it began with.
    """

    def with_defaults(config: Config, defaults: Values) -> Config:
        return config.with_values({key: value for key, value in defaults.items() if not typed.has_typed(key)})

    # Each line reads what the lines above it have settled.
    config = with_defaults(typed, {"env.backend": _backend(typed), "env.action_scale": facts.action_scale})
    if facts.steps_in_time:
        config = with_defaults(config, {"train.total_steps": facts.steps_in_time})
    is_cheap = (facts.is_native or config.env.is_on_device) and config.train.total_steps >= _CHEAP_BUDGET
    if facts.has_images and facts.has_one_cpu_process and not _needs_population(config):
        # Each member would run the convolutions again, and at equal seconds one agent scores more.
        config = config.with_values({"population.size": 1})
    if config.q_critic.alone:
        config = with_defaults(config, {"population.size": 1, "ppo.gamma": Q_CRITIC_GAMMA})
    if facts.is_native or config.train.total_steps > _Q_CRITIC_BUDGET or config.train.max_seconds:
        config = with_defaults(config, {"evolution.genes.q_critic": Gene(frozen=True)})
    config = config.with_values(_population(config, _CHEAP_ISLAND_SIZE if is_cheap else _ISLAND_SIZE, gpus))
    config = with_defaults(config, _env_counts(config, typed, is_cheap, gpus))
    config = with_defaults(config, _batch_and_rate(config, typed, is_cheap))
    if is_cheap:
        config = config.with_values(_few_passes(config, typed, facts.has_images))
    if config.agents.competes:
        config = with_defaults(config, _self_play(typed, facts))
    if config.evolution.env_genes and not config.agents.competes:
        config = with_defaults(config, _ENV_GENES)
    if config.constraints and not config.agents.competes:
        config = with_defaults(config, {"fitness.pick_episodes": _CONSTRAINED_PICK_EPISODES})
    if config.train.starts_from_sb3:
        config = with_defaults(config, {"ppo.normalize_observations": False})
    config = with_defaults(config, _within_gene_ranges(config))
    config = with_defaults(config, {"evolution.genes.return_horizon": _return_horizons(typed)})
    if typed.has_typed("evolution.genes.novelty_coef"):
        config = with_defaults(config, {"evolution.genes.exploration": Gene(choices=["less_noise", "noise"])})
    config = with_defaults(config, {"evolution.generations": _generations(config)})
    if facts.steps_in_time:
        # The estimate has only chosen the defaults. It is the time that ends the run.
        config = with_defaults(config, {"train.total_steps": MOST_STEPS})
    config = config.with_values({"env.num_envs": _in_whole_instances(config, facts.envs_per_instance)})
    _check_horizons(config)
    if config.env.is_on_device:
        _check_device_env(config)
    return Config.model_validate(config.model_dump())


def default_learning_rate(steps: float, is_cheap: bool = False) -> tuple[float, float]:
    """Return the schedule for an island that trains for these steps. Over more updates, their noise adds up further."""
    product, highest = _CHEAP_RATE if is_cheap else _RATE
    rate = min(max(product / max(steps, 1), _LOWEST_RATE), highest)
    return float(f"{rate:.2g}"), 0.0


def _needs_population(config: Config) -> bool:
    """A device env has been built for the usual population by the time that its images are seen."""
    is_described = config.population.model_fields_set or config.evolution.model_fields_set
    return bool(is_described) or config.agents.competes or config.env.is_on_device


def _population(typed: Config, usual_island_size: int, gpus: int) -> Values:
    """Members pool, in islands of more than one, unless a setting rules that out.

    Each GPU gets whole islands, since it would wait for every rollout that another had to send.
    """
    population, evolution, island_size = typed.population, typed.evolution, usual_island_size
    if typed.has_typed("population.island_size"):
        island_size = population.island_size
    elif typed.has_typed("population.size") and gpus > 1:
        island_size = min(island_size, max(population.size // gpus, 1))
    is_alone = typed.has_typed("population.size") and population.size == 1
    obstacles = {
        "evolution.pooling: false": evolution.pooling is False,
        "population.island_size: 1": island_size == 1,
        f"evolution.strategy: {evolution.strategy}": evolution.strategy != "tournament",
        "evolution.genes.horizon": not evolution.genes.horizon.frozen,
    }
    obstacle = next(filter(obstacles.get, obstacles), None)
    if obstacle and not is_alone:
        if island_size > 1 and typed.has_typed("population.island_size"):
            raise ConfigProblems(
                f"population.island_size: {island_size} pools the members' steps, which does not work with {obstacle}; "
                "set it to auto, or remove that"
            )
        # `pooling` is a setting of the tournament, and other strategies do not read it.
        if evolution.pooling is True and evolution.strategy == "tournament":
            raise ConfigProblems(f"evolution.pooling does not work with {obstacle}; set it to false, or remove that")
    pools = not (obstacle or is_alone)
    default_size = max(gpus * island_size, usual_island_size) if pools else max(gpus, _MEMBERS_WITHOUT_POOLING)
    return {
        "evolution.pooling": pools,
        "population.island_size": island_size if pools else 1,
        "population.size": population.size if typed.has_typed("population.size") else default_size,
    }


def _backend(typed: Config) -> str:
    prefix, _, name = typed.env.id.partition("/")
    # `tensor/my_env.py:MyEnv` is a file, whatever its folder is called.
    return _BACKEND_BY_PREFIX.get(prefix, "gymnasium") if name and ".py" not in name else "gymnasium"


def _env_counts(config: Config, typed: Config, is_cheap: bool, gpus: int) -> Values:
    population, pools = config.population, config.evolution.pooling
    envs = max(math.ceil(_ISLAND_ENVS / min(population.size, population.island_size)), _FEWEST_POOLED_EPISODES)
    # The winner is scored alone, which would be slow on only its part of the island's envs.
    evaluation_envs = _ISLAND_ENVS if pools and not typed.has_typed("env.num_envs") else None
    if is_cheap or config.env.is_on_device:
        fewest, most = _DEVICE_ENVS if config.env.is_on_device and is_cheap else _NATIVE_ENVS
        total = min(max(2 ** round(math.log2(config.train.total_steps / _STEPS_PER_ENV)), fewest), gpus * most)
        envs, evaluation_envs = max(total // population.size, _FEWEST_BATCHED_ENVS_OF_A_MEMBER), None
    return {
        "env.num_envs": envs,
        "env.evaluation.num_envs": evaluation_envs,
        "fitness.min_episodes": _FEWEST_POOLED_EPISODES if pools else _FEWEST_EPISODES,
    }


def _batch_and_rate(config: Config, typed: Config, is_cheap: bool) -> Values:
    steps, horizon, minibatch_size = config.member_steps, _HORIZON, _MINIBATCH_SIZE
    # A schedule's horizons have to fit the usual one.
    schedules_horizon = any("horizon" in change.genes for change in config.evolution.schedule)
    # With an LSTM, a smaller minibatch would hold only a few sequences.
    may_shorten = not schedules_horizon and config.network.recurrent == "none"
    if is_cheap or config.env.is_on_device or config.batch_envs >= _LARGE_BATCH_ENVS:
        if typed.has_typed("ppo.horizon"):
            horizon = typed.ppo.horizon
        elif not schedules_horizon:
            horizon = _LARGE_BATCH_HORIZON
        # An update has the same number of gradient steps for any number of envs.
        minibatch_size = config.batch_envs * horizon // _LARGE_BATCH_MINIBATCHES
        minibatch_size = min(max(minibatch_size, _MINIBATCH_SIZE), _LARGEST_MINIBATCH)
        if typed.has_typed("ppo.minibatch_size"):
            minibatch_size = typed.ppo.minibatch_size
        # The learning rate follows the number of gradient steps, and larger minibatches make fewer.
        steps = steps * _MINIBATCH_SIZE / minibatch_size
    elif steps < _SHORT_RUN_STEPS and may_shorten:
        horizon, minibatch_size = _SHORT_RUN_HORIZON, _SHORT_RUN_MINIBATCH_SIZE
    return {
        "ppo.horizon": horizon,
        "ppo.minibatch_size": minibatch_size,
        "ppo.learning_rate": default_learning_rate(steps, is_cheap),
    }


def _few_passes(config: Config, typed: Config, has_images: bool) -> Values:
    """Their genes get one choice each. Fitness is compared at equal steps, so it would always favour more passes."""
    network, values = config.network, dict[str, Any]()
    has_trunk = has_images or network.recurrent != "none" or network.encoder or network.shared is True
    few = {"epochs": config.ppo.epochs, "critic_epochs": 0 if has_trunk else _CHEAP_CRITIC_EPOCHS, "reuse_rollouts": 0}
    for name, default in few.items():
        setting, gene, value = f"ppo.{name}", f"evolution.genes.{name}", getattr(config.ppo, name)
        # A stored run has both, and its `auto` has to keep the meaning that it had.
        if not (typed.has_typed(setting) and typed.has_typed(gene)):
            values[setting] = default if value == "auto" else value
        if not typed.has_typed(gene):
            values[gene] = Gene(choices=[values[setting]])
    return values


def _self_play(typed: Config, facts: EnvFacts) -> Values:
    """A weight that was typed outside its gene's range is kept as it is."""
    values = {**_MATCHES, "agents.mixed_play": not facts.has_perfect_information}
    for name, (weight, gene) in _SELF_PLAY_WEIGHTS.items():
        weight = getattr(typed.ppo, name) if typed.has_typed(f"ppo.{name}") else weight
        is_within = gene.nearest(weight) == weight
        values |= {f"ppo.{name}": weight, f"evolution.genes.{name}": gene if is_within else Gene(frozen=True)}
    return values


def _within_gene_ranges(config: Config) -> Values:
    """Member 0 starts on the `ppo` values, so a default is moved into its gene's range."""
    ppo, starts = config.ppo, {}
    for name, gene in config.evolution.genes.searched().items():
        # `auto` depends on the network, so it is moved once that is known. `null` is a limit that is switched off.
        if name in HYPERPARAMETERS and getattr(ppo, name) not in ("auto", None):
            starts[name] = gene.nearest(schedule_ends(getattr(ppo, name))[0])
    moved = ppo.with_genes(starts)
    return {f"ppo.{name}": getattr(moved, name) for name in starts}


def _return_horizons(typed: Config) -> Gene:
    """A horizon may lie beyond the default ranges of the genes that it sets, but not beyond those that were typed."""

    def allows(name: str, value: float | None) -> bool:
        gene = getattr(typed.evolution.genes, name)
        is_within = not gene.frozen and value is not None and gene.nearest(value) == value
        return is_within or not typed.has_typed(f"evolution.genes.{name}")

    choices = [name for name, genes in RETURN_HORIZONS.items() if allows("gamma", genes["gamma"])]
    if "episode" in choices and not (allows("gae_lambda", 1.0) and allows("horizon", None)):
        choices.remove("episode")
    return Gene(choices=sorted(choices)) if choices else Gene(frozen=True)


def _generations(config: Config) -> int:
    curriculum = config.curriculum
    fewest = RANGE_MOVES if curriculum.ranges else curriculum.patience * len(curriculum.resolved_stages())
    generations = max(_GENERATIONS, _GATE_CHANCES * fewest)
    # A constraint's multiplier moves once in a generation.
    if config.evolution.pooling or config.constraints:
        rollouts = config.train.total_steps // (config.population.size * config.rollout_steps)
        generations = max(generations, rollouts // _MOST_POOLED_ROLLOUTS, min(_POOLED_GENERATIONS, rollouts // 2))
    return min(generations, _MOST_GENERATIONS)


def _in_whole_instances(config: Config, envs_per_instance: int) -> int:
    if envs_per_instance > 1 and config.env.surplus_envs:
        raise ConfigProblems(
            f"env.surplus_envs needs envs that step one by one, and these step {envs_per_instance} at a time"
        )
    return math.ceil(config.env.num_envs / envs_per_instance) * envs_per_instance


def _check_horizons(config: Config) -> None:
    for shorter, longer in pairwise(config.horizons):
        if longer % shorter:
            raise ConfigProblems(
                "ppo.horizon and the values of evolution.genes.horizon should each divide the next, "
                f"and {shorter} does not divide {longer}"
            )
    if len(config.horizons) > 1 and config.env.surplus_envs:
        raise ConfigProblems("evolution.genes.horizon needs envs that step together, so env.surplus_envs should be 0")


def _check_device_env(config: Config) -> None:
    env = config.env
    stages = config.curriculum.resolved_stages()
    in_process = "is one batch in the trainer's process"
    conflicts = {
        "env.workers": (env.workers not in ("auto", 0), in_process),
        "env.surplus_envs": (env.surplus_envs, in_process),
        "env.restarts": (env.restarts, in_process),
        "env.wrappers": (
            env.wrappers or env.evaluation.wrappers or env.validation.wrappers,
            "has to be wrapped in its own code",
        ),
        "evolution.env_genes": (config.evolution.env_genes, "is built once for all members"),
        "a stage's wrappers": (any(stage.wrappers for stage in stages), "has to be wrapped in its own code"),
        "network.frame_stack": (config.network.frame_stack > 1, "has to be wrapped in its own code"),
        "network.action_repeat": (config.network.action_repeat > 1, "has to be wrapped in its own code"),
        "ppo.novelty_coef": (config.ppo.novelty_coef, "keeps its observations on the device"),
        "a horizon gene": (len(config.horizons) > 1, "has rollouts of one length"),
        "train.engine: fused": (config.train.engine == "fused", "needs the stacked engine"),
        "train.compression": (config.train.compression != "none", "keeps its images on the device"),
        "env.evaluation.num_envs above env.num_envs": (
            (env.evaluation.num_envs or 0) > env.num_envs,
            "is evaluated on the copies that it trains on",
        ),
    }
    for setting, (is_set, reason) in conflicts.items():
        if is_set:
            raise ConfigProblems(f"a device env (env.backend: {env.backend}) {reason}; remove {setting}")
