"""Refusing a run that could not fit in memory, before anything is allocated for it."""

from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError
from evopuffer.machine import physical_memory
from evopuffer.policy.network import NetworkSpec
from evopuffer.spaces.codecs import Codecs


def check_memory(config: Config, codecs: Codecs, processes: int) -> None:
    """Counts only what is certain to be held at once, so it never refuses a run that would fit."""
    spec = NetworkSpec.of(config.network, codecs.observations.size, codecs.head)
    # Raw and normalized observations, about a dozen scalars, and a place in the order of each epoch.
    sample_bytes = 8 * spec.inputs + 8 * spec.head.action_size + 48 + 8 * config.ppo.epochs
    # Weights, moments and step counts, in the member and in the engine.
    parameter_bytes = 48
    members = -(-config.population.size // processes)
    needed = members * (config.rollout_steps * sample_bytes + spec.parameter_count * parameter_bytes)
    if needed > physical_memory():
        raise ConfigError(
            f"this run needs at least {needed / 1e9:,.0f} GB of memory and the machine has "
            f"{physical_memory() / 1e9:.0f} GB; lower population.size, env.num_envs, ppo.horizon or network.hidden"
        )
