"""The defaults of a new run that are measured on its env: the scale of its actions, and the steps that fit its time."""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from pathlib import Path

from evopuffer.config.loading import load_config
from evopuffer.config.resolving import changed_keys, for_new_run
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.envs.action_scale import find_action_scale, has_loose_bounds
from evopuffer.envs.buffers import EnvAdapter, round_up_to_multiple
from evopuffer.envs.lookup import Adapters
from evopuffer.envs.vec_env import measure_step_seconds
from evopuffer.errors import ConfigError, warn
from evopuffer.progress import current_progress
from evopuffer.run.starting_members import stored_action_scale

# These rough costs of learning from one env step only have to put a run's length within a factor of two or three.
_LEARNING_SECONDS = {"mlp": 4e-5, "lstm": 2e-4, "images": 3e-3}
_FEWEST_STEPS = 20_000


def for_time_limit(given: Config, adapter: EnvAdapter, processes: int) -> Config:
    """Return the config of a run that only `train.max_seconds` limits, with the defaults of the steps it may take."""
    has_images = any(codecs.observations.images for codecs in adapter.agent_spec.codecs.values())
    learning = _LEARNING_SECONDS["images" if has_images else "mlp" if given.network.recurrent == "none" else "lstm"]
    # A simulator's one step serves all of its envs, and an env that may crash is not stepped in this process.
    is_measured = not (given.env.is_on_device or given.env.least_workers)
    step_seconds = learning + (measure_step_seconds(adapter, given.env.timeout) if is_measured else 0)
    steps = min(max(int(processes * (given.train.max_seconds or 0) / step_seconds), _FEWEST_STEPS), MOST_STEPS)
    planned = for_new_run(load_config(given, {("train", "total_steps"): steps}), processes)
    return load_config(planned.model_dump(), {("train", "total_steps"): MOST_STEPS})


def with_whole_instances(config: Config, adapter: EnvAdapter, warns: bool) -> Config:
    """Round `env.num_envs` up to whole instances of an external vector env, which steps several envs at once."""
    batch = adapter.rows_per_instance // adapter.agent_spec.size
    if batch > 1 and config.env.surplus_envs:
        raise ConfigError(f"env.surplus_envs needs envs that step one by one, and these step {batch} at a time")
    envs = round_up_to_multiple(config.env.num_envs, batch)
    if envs != config.env.num_envs and warns:
        warn(f"these envs come {batch} at a time, so env.num_envs is {envs} and not {config.env.num_envs}")
    return load_config(config, {("env", "num_envs"): envs})


def action_scale(config: Config, adapter: EnvAdapter, find: Callable[[Config], Adapters]) -> float | None:
    """Resolve `env.action_scale: auto`. `find` returns the adapters for another config."""
    if config.train.warm_start:
        return stored_action_scale(Path(config.train.warm_start), config)
    if config.env.action_bounds != "rescale" or not has_loose_bounds(adapter.agent_spec):
        return None
    clock = current_progress().clock
    clock.begin("finding the scale of the actions", 0)
    in_env_units = find(load_config(config, {("env", "action_scale"): 1.0})).training
    scale = find_action_scale(in_env_units, config.env, 0, config.train.seed)
    clock.begin("starting", 0)
    return scale


def as_measured_by(stored: Config, given: Config) -> Config:
    """Return a new run's config with what a stored run has measured, so that it need not measure again."""
    keys: list[KeyPath] = [("env", "action_scale")] if given.env.action_scale == "auto" else []
    if given.train.has_only_a_time_limit:
        budgets = (load_config(given, {("train", "total_steps"): steps}) for steps in (_FEWEST_STEPS, MOST_STEPS))
        keys += [key for key, _, _ in changed_keys(*(for_new_run(config, 1) for config in budgets))]
    return load_config(given, {key: reduce(getitem, key, stored.model_dump()) for key in keys})
