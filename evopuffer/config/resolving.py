"""The settings that depend on how a run is started."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evopuffer.config import names
from evopuffer.config.loading import load_config
from evopuffer.config.schema import Config
from evopuffer.config.values import WrapperEntry
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.errors import ConfigError

# What is left is what the run is, and another value would make it another run.
RESUMABLE = (
    "train.total_steps",
    "train.max_seconds",
    "train.target_fitness",
    "train.device",
    "train.engine",
    "train.threads",
    "train.precision",
    "train.compression",
    "train.memory_gb",
    "train.checkpoint_every",
    "train.checkpoint_seconds",
    "train.keep_checkpoints",
    "env.workers",
    "env.timeout",
    "env.restarts",
    "log.trackers",
    "log.project",
    "log.options",
    "log.timeout",
)
_LATER_SETTINGS = {"shared_rollouts": 0, "max_cost": None}
# A run has this many times the generations in which it could at best pass all its stages.
_GATE_CHANCES = 5
# A run with a target often ends before it has narrowed, so the founders' steps have to count for all of them.
_LENDERS_TOWARD_A_TARGET = 7


def for_new_run(config: Config, processes: int) -> Config:
    """Fixed here and saved, so that a resume elsewhere goes on with the same run."""
    env, population, curriculum = config.env, config.population, config.curriculum
    resolved: dict[KeyPath, Any] = {
        ("env", "id"): names.anchored(env.id),
        ("network", "encoder"): config.network.encoder and names.anchored(config.network.encoder),
        ("env", "wrappers"): _anchored(env.wrappers),
        ("env", "evaluation", "wrappers"): env.evaluation.wrappers and _anchored(env.evaluation.wrappers),
        ("agents", "yardstick"): config.agents.yardstick and names.anchored(config.agents.yardstick),
        ("curriculum", "stages"): [
            stage.model_dump() | {"id": stage.id and names.anchored(stage.id), "wrappers": _anchored(stage.wrappers)}
            for stage in curriculum.stages
        ],
    }
    if "generations" not in config.evolution.model_fields_set:
        needed = _GATE_CHANCES * curriculum.patience * len(curriculum.course())
        resolved["evolution", "generations"] = min(max(config.evolution.generations, needed), 1_000_000)
    if "shared_rollouts" not in config.evolution.model_fields_set and config.train.target_fitness is not None:
        resolved["evolution", "shared_rollouts"] = _LENDERS_TOWARD_A_TARGET
    if "final_size" not in population.model_fields_set:
        resolved["population", "final_size"] = max(population.final_size, min(processes, population.size))
    if config.train.warm_start:
        resolved["train", "warm_start"] = str(Path(config.train.warm_start).expanduser().absolute())
    return load_config(config, resolved)


def for_resumed_run(path: Path, changes: Mapping[KeyPath, Any]) -> Config:
    # A run that was saved before these settings existed goes on as it began.
    lacking = _LATER_SETTINGS.keys() - load_config(path).evolution.model_fields_set
    as_begun: dict[KeyPath, Any] = {("evolution", name): _LATER_SETTINGS[name] for name in lacking}
    saved, config = load_config(path, as_begun), load_config(path, {**as_begun, **changes})
    # A file may have moved, and a Python object has to be given again. The checkpoint still checks the spaces.
    code = {"env.id": saved.env.id, "network.encoder": saved.network.encoder or ""}
    code["agents.yardstick"] = saved.agents.yardstick or ""
    free = [*RESUMABLE, *(key for key, name in code.items() if names.is_file(name) or name.startswith(names.GIVEN))]
    for section, keys in config.model_dump().items():
        for key, value in keys.items():
            if value != saved.model_dump()[section][key] and f"{section}.{key}" not in free:
                raise ConfigError(
                    f"{section}.{key} cannot change on a resume; start a new run with train.warm_start for that. "
                    f"What can change: {', '.join(RESUMABLE)}"
                )
    if config.train.total_steps < saved.train.total_steps:
        raise ConfigError(f"a resume can raise train.total_steps from {saved.train.total_steps:,}, but not lower it")
    encoder = config.network.encoder and names.anchored(config.network.encoder)
    return load_config(config, {("env", "id"): names.anchored(config.env.id), ("network", "encoder"): encoder})


def _anchored(wrappers: list[WrapperEntry]) -> list[WrapperEntry]:
    return [
        names.anchored(entry) if isinstance(entry, str) else {names.anchored(key): each for key, each in entry.items()}
        for entry in wrappers
    ]
