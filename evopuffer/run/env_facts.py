"""Measures the facts about an env that defaults depend on: its action scale, its batches, its speed and more."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from evopuffer.config.resolver import EnvFacts, resolve
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS
from evopuffer.envs.action_scale import find_action_scale, has_loose_bounds
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.perfect_information import has_perfect_information
from evopuffer.envs.vec_env import measure_step_seconds
from evopuffer.progress import current_progress
from evopuffer.run.cluster import Cluster
from evopuffer.run.devices import may_use_gpu
from evopuffer.run.starting_members import stored_action_scale

# These rough costs of learning from one env step only have to put a run's length within a factor of two or three.
_LEARNING_SECONDS = {"mlp": 4e-5, "lstm": 2e-4, "images": 3e-3}
# The defaults for cheap steps are this many times as fast on a CPU, and a GPU is guessed to be this many.
_CHEAP_SPEED, _GPU_SPEED = 4, 40
FEWEST_STEPS_IN_TIME = 20_000


def measure_env(typed: Config, adapter: EnvAdapter, find: Callable[[Config], Adapters], cluster: Cluster) -> EnvFacts:
    """Measure only what the config leaves open. `find` returns the adapters for other settings."""
    config = resolve(typed)
    kind, steps_in_time = kind_of_env(config, adapter, cluster), None
    if typed.train.has_only_a_time_limit:
        network = "images" if kind.has_images else "mlp" if config.network.recurrent == "none" else "lstm"
        on_gpu = (kind.has_images or config.env.is_on_device) and may_use_gpu(config, cluster)
        speed = _GPU_SPEED if on_gpu else _CHEAP_SPEED if kind.is_native or config.env.is_on_device else 1
        steps_in_time = _steps_in_time(config, adapter, cluster.size, _LEARNING_SECONDS[network] / speed)
    # An env that may crash is not stepped in this process.
    tries_game = config.agents.competes and not (typed.has_typed("agents.mixed_play") or config.env.least_workers)
    return replace(
        kind,
        has_perfect_information=tries_game and has_perfect_information(adapter, config.env.timeout),
        steps_in_time=steps_in_time,
        action_scale=_action_scale(config, adapter, find) if config.env.action_scale == "auto" else "auto",
    )


def kind_of_env(config: Config, adapter: EnvAdapter, cluster: Cluster) -> EnvFacts:
    """Return the facts that take no steps to find, and so are the same for every seed."""
    has_images = adapter.agent_spec.has_images
    return EnvFacts(
        is_native=adapter.is_native and not adapter.agent_spec.is_multi_agent,
        has_images=has_images,
        has_one_cpu_process=has_images and cluster.size == 1 and not may_use_gpu(config, cluster),
        envs_per_instance=adapter.rows_per_instance // adapter.agent_spec.size,
    )


def _steps_in_time(config: Config, adapter: EnvAdapter, processes: int, learning_seconds: float) -> int:
    # A simulator's one step serves all of its envs, and an env that may crash is not stepped in this process.
    is_measured = not (config.env.is_on_device or config.env.least_workers)
    step_seconds = learning_seconds + (measure_step_seconds(adapter, config.env.timeout) if is_measured else 0)
    steps = int(processes * (config.train.max_seconds or 0) / step_seconds)
    return min(max(steps, FEWEST_STEPS_IN_TIME), MOST_STEPS)


def _action_scale(config: Config, adapter: EnvAdapter, find: Callable[[Config], Adapters]) -> float | None:
    if config.train.warm_start:
        return stored_action_scale(Path(config.train.warm_start), config)
    if config.env.action_bounds != "rescale" or not has_loose_bounds(adapter.agent_spec):
        return None
    clock = current_progress().clock
    clock.begin("finding the scale of the actions", 0)
    in_env_units = find(config.with_values({"env.action_scale": 1.0})).training
    scale = find_action_scale(in_env_units, config.env, 0, config.train.seed)
    clock.begin("starting", 0)
    return scale
