"""Resolves the settings that depend on how a run starts, and checks which of them a resume may change."""

from collections.abc import Iterator, Mapping
from typing import Any

from evopuffer.config import names
from evopuffer.config.arguments import is_unsaved
from evopuffer.config.loading import load_config
from evopuffer.config.ppo import PLAIN_NETWORK, PLAIN_PPO
from evopuffer.config.schema import Config
from evopuffer.config.values import WrapperEntry
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.errors import ConfigError, warn

Changes = Mapping[KeyPath, Any]

# A resume may change these settings. All others define the run, and changing one would make it another run.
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
    "evolution.share_across_processes",
    "env.workers",
    "env.timeout",
    "env.restarts",
    "fitness.min_episodes",
    "fitness.evaluation_episodes",
    "fitness.pick_episodes",
    "fitness.target_episodes",
    "fitness.score_episodes",
    "fitness.max_episode_steps",
    "log.info_keys",
    "log.trackers",
    "log.project",
    "log.options",
    "log.timeout",
)
# A run that was saved before these settings existed behaved as if it had these values.
_LEGACY_DEFAULTS = {
    ("evolution", "pooling"): False,
    ("evolution", "shared_rollouts"): 0,
    ("evolution", "max_cost"): None,
    **{("network", name): value for name, value in PLAIN_NETWORK.items()},
    **{("ppo", name): value for name, value in PLAIN_PPO.items()},
}
# By default, a run gets at least this many times the fewest generations in which it could pass all its stages.
_GATE_CHANCES = 5
# Pooled members drift apart until a generation's end averages them, and then learn less from each other's steps.
_POOLED_GENERATIONS, _MOST_POOLED_ROLLOUTS = 40, 16
# A run with a target often ends before any halving, so each initial member should learn from the others' steps.
_SHARED_ROLLOUTS_WITH_TARGET = 7


def for_new_run(config: Config, processes: int) -> Config:
    """Fill in the defaults that depend on other settings. They are saved, so a resume elsewhere is the same run."""
    population, curriculum = config.population, config.curriculum
    resolved = _absolute_names(config)
    if "generations" not in config.evolution.model_fields_set:
        needed = _GATE_CHANCES * curriculum.patience * len(curriculum.resolved_stages())
        if config.pools:
            rollouts = config.train.total_steps // (population.size * config.rollout_steps)
            needed = max(needed, rollouts // _MOST_POOLED_ROLLOUTS, min(_POOLED_GENERATIONS, rollouts // 2))
        resolved["evolution", "generations"] = min(max(config.evolution.generations, needed), 1_000_000)
    resolved["evolution", "pooling"] = config.pools
    has_target = config.train.target_fitness is not None
    if has_target and not config.pools and "shared_rollouts" not in config.evolution.model_fields_set:
        resolved["evolution", "shared_rollouts"] = _SHARED_ROLLOUTS_WITH_TARGET
    if not config.pools and "final_size" not in population.model_fields_set:
        resolved["population", "final_size"] = max(population.final_size, min(processes, population.size))
    if config.train.warm_start:
        resolved["train", "warm_start"] = str(names.user_path(config.train.warm_start).absolute())
    if config.train.starts_from_sb3 and "normalize_observations" not in config.ppo.model_fields_set:
        resolved["ppo", "normalize_observations"] = False
    return load_config(config, resolved)


def unused_settings(config: Config) -> Iterator[str]:
    """Yield a warning for each setting of a new run that has no effect beside the others."""
    needs = {
        "network.lstm_size": ("network.recurrent: lstm", config.network.recurrent != "none"),
        "network.encoder_kwargs": ("network.encoder", config.network.encoder),
        "fitness.info_reduce": ("fitness.info_key", config.fitness.info_key),
        "imitation.steps": ("imitation.expert or imitation.dataset", config.imitation.source),
    }
    for key, (needed, is_given) in needs.items():
        section, name = key.split(".")
        if not is_given and name in getattr(config, section).model_dump(exclude_defaults=True):
            yield f"{key} has no effect without {needed}"
    for tracker in sorted(config.log.options.keys() - config.log.trackers):
        yield f"log.options.{tracker} has no effect, since {tracker} is not in log.trackers"
    keeps_genes = config.train.warm_start and not config.train.starts_from_file and config.evolution.searches
    if keeps_genes and (kept := sorted(config.ppo.model_fields_set & config.evolution.genes.searched().keys())):
        yield (
            f"members keep their {', '.join(kept)} from the warm start, whatever the ppo section says; "
            f"to replace one, also set evolution.genes.{kept[0]} to frozen, and so on"
        )


def as_saved(settings: Any) -> Config:
    """Read a run's stored settings, with the legacy default for any that did not exist when it was saved."""
    if not isinstance(settings, Mapping):
        raise ConfigError("it holds no settings")
    stored = load_config(settings)
    lacking = [(part, name) for part, name in _LEGACY_DEFAULTS if name not in getattr(stored, part).model_fields_set]
    return load_config(settings, {key: _LEGACY_DEFAULTS[key] for key in lacking})


def for_resumed_run(saved: Config, changes: Changes) -> Config:
    config = with_changes(saved, changes)
    for key, before, now in changed_keys(saved, config):
        if not may_change(key, before):
            raise ConfigError(
                f"{'.'.join(key)} cannot change on a resume; start a new run with train.warm_start for that. "
                f"What can change: {', '.join(RESUMABLE)}"
            )
        is_moved_file = (
            isinstance(now, str) and names.is_file(now) and names.short_name(now) == names.short_name(str(before))
        )
        if ".".join(key[:2]) not in RESUMABLE and not is_moved_file:
            setting = ".".join(key).removesuffix(".!python")
            warn(f"{setting} is not the object that the run began with: it was {before}, and is {now}")
    if config.train.total_steps < saved.train.total_steps:
        raise ConfigError(f"a resume can raise train.total_steps from {saved.train.total_steps:,}, but not lower it")
    return config


def by_key_path(changes: Mapping[str, Any] | None) -> dict[KeyPath, Any]:
    return {tuple(key.split(".")): value for key, value in (changes or {}).items()}


def with_changes(saved: Config, changes: Changes) -> Config:
    config = load_config(saved, changes)
    return load_config(config, _absolute_names(config))


def changed_keys(one: Config, other: Config) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yield the key of each value that differs, and that value in both configs."""
    return _differences((), one.model_dump(mode="json"), other.model_dump(mode="json"))


def may_change(key: KeyPath, saved_value: Any) -> bool:
    """Return whether a resume may change this key.

    Besides RESUMABLE, a file of code may have moved, and a Python object has to be given again. The env's spaces are
    still checked against the checkpoint.
    """
    names_code = key[-1] in ("id", "encoder", "yardstick", "extra_loss", "expert") or "wrappers" in key
    is_file = names_code and "kwargs" not in key and isinstance(saved_value, str) and names.is_file(saved_value)
    return ".".join(key[:2]) in RESUMABLE or is_file or is_unsaved(saved_value)


def _differences(key: KeyPath, one: Any, other: Any) -> Iterator[tuple[KeyPath, Any, Any]]:
    if isinstance(one, dict) and isinstance(other, dict) and (one.keys() == other.keys() or "kwargs" in key[-1:]):
        for name in one | other:
            yield from _differences((*key, name), one.get(name, "unset"), other.get(name, "unset"))
    elif (
        isinstance(one, list)
        and isinstance(other, list)
        and len(one) == len(other)
        and ("kwargs" not in key or is_unsaved(one))
    ):
        for item, other_item in zip(one, other, strict=True):
            yield from _differences(key, item, other_item)
    elif one != other:
        yield key, one, other


def _absolute_names(config: Config) -> dict[KeyPath, Any]:
    """Return every name of code in the config with its file's absolute path, so that it works from any folder."""
    env = config.env
    return {
        ("env", "id"): names.with_absolute_path(env.id),
        ("network", "encoder"): config.network.encoder and names.with_absolute_path(config.network.encoder),
        ("env", "wrappers"): _absolute_wrappers(env.wrappers),
        ("env", "evaluation", "wrappers"): env.evaluation.wrappers and _absolute_wrappers(env.evaluation.wrappers),
        ("agents", "yardstick"): config.agents.yardstick and names.with_absolute_path(config.agents.yardstick),
        ("imitation", "expert"): config.imitation.expert and names.with_absolute_path(config.imitation.expert),
        ("train", "extra_loss"): config.train.extra_loss and names.with_absolute_path(config.train.extra_loss),
        ("curriculum", "stages"): [
            stage.model_dump()
            | {"id": stage.id and names.with_absolute_path(stage.id), "wrappers": _absolute_wrappers(stage.wrappers)}
            for stage in config.curriculum.stages
        ],
    }


def _absolute_wrappers(wrappers: list[WrapperEntry]) -> list[WrapperEntry]:
    return [
        names.with_absolute_path(entry)
        if isinstance(entry, str)
        else {names.with_absolute_path(key): args for key, args in entry.items()}
        for entry in wrappers
    ]
