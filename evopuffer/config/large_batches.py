"""The defaults that follow a large batch of envs, and the settings that a device env rules out."""

import math
from typing import TYPE_CHECKING, Any

from evopuffer.config.genes import Gene

if TYPE_CHECKING:
    from evopuffer.config.schema import Config

# A device env gets one copy for this many steps of the budget, which leaves each member about 500 updates.
_STEPS_PER_ENV = 2**14
_FEWEST_ENVS, _MOST_ENVS = 64, 4096
_FEWEST_ENVS_OF_A_MEMBER = 8

_LARGE_BATCH_ENVS = 256
_HORIZON = 32
_MINIBATCHES = 8
_SMALLEST_MINIBATCH, _LARGEST_MINIBATCH = 128, 2**19


def device_env_count(config: "Config") -> int:
    """Return the default of `env.num_envs` for a device env."""
    envs = 2 ** round(math.log2(config.train.total_steps / _STEPS_PER_ENV))
    return max(min(max(envs, _FEWEST_ENVS), _MOST_ENVS) // config.population.size, _FEWEST_ENVS_OF_A_MEMBER)


def has_large_batch(config: "Config") -> bool:
    return config.env.is_on_device or config.batch_envs >= _LARGE_BATCH_ENVS


def large_batch_defaults(config: "Config", keeps_horizon: bool) -> dict[str, Any]:
    """Return `ppo` defaults under which an update has the same number of gradient steps for any number of envs."""
    ppo = config.ppo
    horizon = ppo.horizon if keeps_horizon or "horizon" in ppo.model_fields_set else _HORIZON
    size = min(max(config.batch_envs * horizon // _MINIBATCHES, _SMALLEST_MINIBATCH), _LARGEST_MINIBATCH)
    return {"horizon": horizon, "minibatch_size": size}


def minibatch_gene(config: "Config") -> Gene:
    """On a device, an update is as long as that of the member with the smallest minibatch, so none gets a smaller."""
    size = config.ppo.minibatch_size
    return config.evolution.genes.minibatch_size.model_copy(
        update={"min": size, "max": max(min(4 * size, _LARGEST_MINIBATCH), size)}
    )


def check_device_env(config: "Config") -> None:
    env = config.env
    stages = config.curriculum.resolved_stages()
    in_process = "is one batch in the trainer's process"
    conflicts = {
        "env.workers": (env.workers not in ("auto", 0), in_process),
        "env.surplus_envs": (env.surplus_envs, in_process),
        "env.restarts": (env.restarts, in_process),
        "env.wrappers": (env.wrappers or env.evaluation.wrappers, "has to be wrapped in its own code"),
        "a stage's wrappers": (any(stage.wrappers for stage in stages), "has to be wrapped in its own code"),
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
            raise ValueError(f"a device env (env.backend: {env.backend}) {reason}; remove {setting}")
