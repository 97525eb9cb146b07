"""Whether a run pools its members' experience, and the defaults that differ if it does."""

from functools import reduce
from typing import TYPE_CHECKING, Any

from evopuffer.config.genes import FROZEN, GenesConfig

if TYPE_CHECKING:
    from evopuffer.config.schema import Config

_MEMBERS = 4
# The members split as many envs as one agent has.
_ENVS = 8
# A standard error needs this many episodes, so each member has at least this many envs.
_FEWEST_EPISODES = 2

_GENES = GenesConfig.model_validate(
    {
        "learning_rate": {"min": 1e-4, "max": 4e-3},
        "gamma": {"min": 0.95, "max": 0.9999},
        "entropy_coef": {"min": 1e-3},
        "reuse_rollouts": {"max": 5},
        "critic_epochs": {"max": 4},
        "clip_range": FROZEN,
        "value_coef": FROZEN,
        "minibatch_size": FROZEN,
    }
)

POOLING_DEPENDENT = {
    "population": ("size", "island_size"),
    "env": ("num_envs",),
    "evolution": ("pooling",),
    "fitness": ("min_episodes",),
}
"""The settings of each section whose defaults depend on whether the run pools."""


def wants_pooling(config: "Config") -> bool:
    """Resolve `evolution.pooling`. Raise ValueError if it is true beside a setting that rules it out."""
    evolution = config.evolution
    choice = evolution.pooling if "pooling" in evolution.model_fields_set else "auto"
    if not choice or evolution.strategy != "tournament" or _size(config) == 1:
        return False
    conflicts = {
        "agents.mode: competitive": config.agents.competes,
        "evolution.genes.horizon": not evolution.genes.horizon.frozen,
    }
    if choice is True:
        for setting in filter(conflicts.get, conflicts):
            raise ValueError(f"evolution.pooling does not work with {setting}; set it to false, or remove that")
        return True
    train = config.train
    from_population = "warm_start_from" in train.model_fields_set and train.warm_start_from == "population"
    return not (any(conflicts.values()) or (train.warm_start and from_population))


def pooling_defaults(config: "Config", pools: bool) -> dict[tuple[str, ...], dict[str, Any]]:
    """Return the defaults that depend on pooling, by the path of their section."""
    size = _size(config)
    splits_envs = "num_envs" not in config.env.model_fields_set
    pooled: dict[tuple[str, ...], dict[str, Any]] = {
        ("population",): {"size": size, "island_size": _MEMBERS},
        ("env",): {"num_envs": max(-(-_ENVS // min(size, _MEMBERS)), _FEWEST_EPISODES)},
        # The winner is scored alone, which would be slow on only its part of the envs.
        ("env", "evaluation"): {"num_envs": _ENVS if splits_envs else None},
        ("evolution", "genes"): dict(_GENES),
        ("fitness",): {"min_episodes": _FEWEST_EPISODES},
    }
    if pools:
        return pooled
    # A section that comes from a pooled config still holds that one's defaults.
    sections = {path: type(reduce(getattr, path, config)).model_construct() for path in pooled}
    sections["evolution", "genes"] = GenesConfig()
    return {path: {name: getattr(sections[path], name) for name in values} for path, values in pooled.items()}


def _size(config: "Config") -> int:
    return config.population.size if "size" in config.population.model_fields_set else _MEMBERS
