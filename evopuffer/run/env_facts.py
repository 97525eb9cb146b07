"""Measures the facts about an env that defaults depend on: its action scale, its batches and its speed."""

from collections.abc import Callable
from pathlib import Path

from evopuffer.config.resolver import EnvFacts, resolve
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS
from evopuffer.envs.action_scale import find_action_scale, has_loose_bounds
from evopuffer.envs.buffers import EnvAdapter
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.vec_env import measure_step_seconds
from evopuffer.progress import current_progress
from evopuffer.run.starting_members import stored_action_scale

# These rough costs of learning from one env step only have to put a run's length within a factor of two or three.
_LEARNING_SECONDS = {"mlp": 4e-5, "lstm": 2e-4, "images": 3e-3}
# The defaults for cheap steps are this many times as fast on a CPU, and about this many with a simulator on a GPU.
_CHEAP_SPEED, _GPU_SPEED = 4, 40
FEWEST_STEPS_IN_TIME = 20_000


def measure_env(
    typed: Config, adapter: EnvAdapter, find: Callable[[Config], Adapters], processes: int, on_gpu: bool
) -> EnvFacts:
    """Measure only what the config leaves open. `find` returns the adapters for other settings.

    `on_gpu` says whether the env itself runs on a GPU.
    """
    config = resolve(typed)
    is_native = adapter.is_native and not adapter.agent_spec.is_multi_agent
    speed = _GPU_SPEED if on_gpu else _CHEAP_SPEED if is_native or config.env.is_on_device else 1
    return EnvFacts(
        is_native=is_native,
        steps_in_time=_steps_in_time(config, adapter, processes, speed) if typed.train.has_only_a_time_limit else None,
        action_scale=_action_scale(config, adapter, find) if config.env.action_scale == "auto" else "auto",
        envs_per_instance=adapter.rows_per_instance // adapter.agent_spec.size,
    )


def _steps_in_time(config: Config, adapter: EnvAdapter, processes: int, speed: float) -> int:
    has_images = any(codecs.observations.images for codecs in adapter.agent_spec.codecs.values())
    learning = _LEARNING_SECONDS["images" if has_images else "mlp" if config.network.recurrent == "none" else "lstm"]
    # A simulator's one step serves all of its envs, and an env that may crash is not stepped in this process.
    is_measured = not (config.env.is_on_device or config.env.least_workers)
    step_seconds = learning / speed + (measure_step_seconds(adapter, config.env.timeout) if is_measured else 0)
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
