"""Whether a run pools its members' experience, and the defaults that differ if it does."""

from typing import TYPE_CHECKING, Any

from evopuffer.config.genes import FROZEN, GenesConfig

if TYPE_CHECKING:
    from evopuffer.config.schema import Config

_MEMBERS = 4
# The members split as many envs as one agent has. Each needs two, or its fitness would have no standard error.
_ENVS, _FEWEST_ENVS = 8, 2
# Every member learns from every step, so the compute of a step grows with their number.
_MOST_MEMBERS = 8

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
    "population": ("size", "final_size"),
    "env": ("num_envs",),
    "evolution": ("pooling",),
    "fitness": ("min_episodes", "pick_episodes"),
}
"""The settings of each section whose defaults depend on whether the run pools."""


def wants_pooling(config: "Config") -> bool:
    """Resolve `evolution.pooling`. Raise ValueError if it is true beside a setting that rules it out."""
    population, evolution = config.population, config.evolution
    choice = evolution.pooling if "pooling" in evolution.model_fields_set else "auto"
    if not choice or evolution.strategy != "tournament" or _size(config) == 1:
        return False
    has_final_size = "final_size" in population.model_fields_set
    conflicts = {
        "agents.mode: competitive": config.agents.competes,
        "evolution.genes.horizon": not evolution.genes.horizon.frozen,
        "a population.final_size other than the size": has_final_size and population.final_size != _size(config),
        "evolution.shared_rollouts": evolution.shared_rollouts != type(evolution)().shared_rollouts,
    }
    if choice is True:
        for setting in filter(conflicts.get, conflicts):
            raise ValueError(f"evolution.pooling does not work with {setting}; set it to false, or remove that")
        return True
    asks_for_separate_members = (
        has_final_size
        or "shared_rollouts" in evolution.model_fields_set
        or ("warm_start_from" in config.train.model_fields_set and config.train.warm_start_from == "population")
    )
    return not (any(conflicts.values()) or asks_for_separate_members or _size(config) > _MOST_MEMBERS)


def pooled_defaults(config: "Config") -> dict[tuple[str, ...], dict[str, Any]]:
    """Return the defaults of a pooled run, by the path of their section."""
    size = _size(config)
    return {
        ("population",): {"size": size, "final_size": size},
        ("env",): {"num_envs": max(-(-_ENVS // size), _FEWEST_ENVS)},
        # The winner is scored alone, which would be slow on only its part of the envs.
        ("env", "evaluation"): {} if "num_envs" in config.env.model_fields_set else {"num_envs": _ENVS},
        ("evolution", "genes"): {name: getattr(_GENES, name) for name in _GENES.model_fields_set},
        # The members were one policy a generation ago, so episodes that tell them apart are not worth their steps.
        ("fitness",): {"min_episodes": _FEWEST_ENVS, "pick_episodes": 0},
    }


def _size(config: "Config") -> int:
    return config.population.size if "size" in config.population.model_fields_set else _MEMBERS
