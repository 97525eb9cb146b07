"""Lists the code that a config names, and checks which settings a resume may change."""

from collections.abc import Iterator, Mapping
from typing import Any

from evopuffer.config import names
from evopuffer.config.arguments import comparable, is_unsaved, secret_keys
from evopuffer.config.curriculum import Stage
from evopuffer.config.loading import load_settings
from evopuffer.config.names import NamedCode
from evopuffer.config.schema import Config
from evopuffer.config.sections import EnvConfig
from evopuffer.config.values import WrapperEntry, wrapper_parts
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.errors import ConfigError, warn

Changes = Mapping[KeyPath, Any]

# A resume may change these settings. All others define the run, and changing one would make it another run.
RESUMABLE = (
    "train.total_steps",
    "train.max_seconds",
    "train.target_fitness",
    "train.stop_after_plateau",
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
_FUNCTION_KEYS = (("network", "encoder"), ("agents", "yardstick"), ("imitation", "expert"), ("train", "extra_loss"))
# A warm start keeps the old networks and their normalizers, so it would refuse or ignore a change to these.
_FIXED_BY_WEIGHTS = ("network.", "agents.", "imitation.", "ppo.normalize_", "train.warm_start")


def unused_settings(config: Config) -> Iterator[str]:
    """Yield a warning for each setting of a new run that has no effect beside the others."""
    evolution = config.evolution
    may_try_lstm = evolution.searches and evolution.pooling is not False and not evolution.genes.memory.frozen
    needs = {
        "network.lstm_size": ("network.recurrent: lstm", config.network.recurrent != "none" or may_try_lstm),
        "network.encoder_kwargs": ("network.encoder", config.network.encoder),
        "fitness.info_reduce": ("fitness.info_key", config.fitness.info_key),
        "evolution.env_genes": ("a population that searches", config.is_searched),
        "imitation.steps": ("imitation.expert or imitation.dataset", config.imitation.source),
    }
    for key, (needed, is_given) in needs.items():
        section, name = key.split(".")
        if not is_given and name in getattr(config, section).model_dump(exclude_defaults=True):
            yield f"{key} has no effect without {needed}"
    for tracker in sorted(config.log.options.keys() - config.log.trackers):
        yield f"log.options.{tracker} has no effect, since {tracker} is not in log.trackers"


def refuse_partial_sums(config: Config) -> None:
    """The `action_repeat` wrapper gives only its last step's `info`, so a sum over an episode would be too small."""
    summed = [key for key, constraint in config.constraints.items() if constraint.reduce == "sum"]
    if config.fitness.info_key and config.fitness.info_reduce == "sum":
        summed.append(config.fitness.info_key)
    env, stages = config.env, config.curriculum.stages
    wrappers = [*env.wrappers, *(env.evaluation.wrappers or []), *(env.validation.wrappers or [])]
    wrappers += [wrapper for stage in stages for wrapper in stage.wrappers]
    if summed and any(isinstance(wrapper, dict) and "action_repeat" in wrapper for wrapper in wrappers):
        raise ConfigError(
            f"the action_repeat wrapper drops the info of all but its last step, so the sum of '{summed[0]}' would be "
            "too small; have the env give a running total, or set network.action_repeat in place of the wrapper"
        )


def for_resumed_run(saved: Config, changes: Changes) -> Config:
    config = with_changes(saved, changes)
    for key, before, now in changed_keys(saved, config):
        if not may_change(key, before):
            raise ConfigError(_how_to_change(key, saved))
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
    config = load_settings(saved, changes)
    names.note_passed(code for code in named_code(config) if is_changed(code.key, changes))
    return _with_absolute_names(config)


def with_absolute_paths(typed: Config) -> Config:
    """Return a new run's config in the form that is saved, which works from any folder."""
    warm_start = typed.train.warm_start and str(names.user_path(typed.train.warm_start).absolute())
    return _with_absolute_names(typed.with_values({"train.warm_start": warm_start}))


def _with_absolute_names(config: Config) -> Config:
    env = config.env
    functions = {f"{section}.{name}": getattr(getattr(config, section), name) for section, name in _FUNCTION_KEYS}
    stages = [
        stage.with_values(
            {"id": stage.id and names.with_absolute_path(stage.id), "wrappers": _absolute_wrappers(stage.wrappers)}
        )
        for stage in config.curriculum.stages
    ]
    return config.with_values(
        {
            **{key: name and names.with_absolute_path(name) for key, name in functions.items()},
            "env.id": names.with_absolute_path(env.id),
            "env.wrappers": _absolute_wrappers(env.wrappers),
            "env.evaluation.wrappers": env.evaluation.wrappers and _absolute_wrappers(env.evaluation.wrappers),
            "env.validation.wrappers": env.validation.wrappers and _absolute_wrappers(env.validation.wrappers),
            "curriculum.stages": stages,
        }
    )


def named_code(config: Config) -> Iterator[NamedCode]:
    """Yield every name of code in a config."""
    yield from named_env_code(config.env)
    for stage in config.curriculum.stages:
        yield from named_stage_code(stage, ("curriculum", "stages"), ("curriculum", "stages"))
    for section, name in _FUNCTION_KEYS:
        if code := getattr(getattr(config, section), name):
            yield NamedCode((section, name), code, "function")
    for tracker in config.log.trackers:
        yield from _named_servers(("log", "options", tracker), config.log.options.get(tracker))


def named_env_code(env: EnvConfig) -> Iterator[NamedCode]:
    yield NamedCode(("env", "id"), env.id, "env")
    yield from _named_wrappers(("env", "wrappers"), env.wrappers)
    yield from _named_wrappers(("env", "evaluation", "wrappers"), env.evaluation.wrappers or [])
    yield from _named_wrappers(("env", "validation", "wrappers"), env.validation.wrappers or [])


def named_stage_code(stage: Stage, id_key: KeyPath, wrappers_key: KeyPath) -> Iterator[NamedCode]:
    if stage.id:
        yield NamedCode(id_key, stage.id, "env")
    yield from _named_wrappers(wrappers_key, stage.wrappers)


def keys_to_give_again(config: Config) -> list[str]:
    """Return the dotted keys that hold secrets."""
    sections = config.env, config.env.evaluation, config.env.validation, config.network, *config.curriculum.stages
    return secret_keys([dict(section) for section in sections])


def is_changed(key: KeyPath, changes: Changes) -> bool:
    """Return whether the changes set this key, or a section that holds it."""
    return any(key[: len(changed)] == changed for changed in changes)


def changed_keys(one: Config, other: Config) -> Iterator[tuple[KeyPath, Any, Any]]:
    """Yield the key of each value that differs, and that value in both configs."""
    return _differences((), *(comparable(config.model_dump(mode="json")) for config in (one, other)))


def may_change(key: KeyPath, saved_value: Any) -> bool:
    """Return whether a resume may change this key.

    Besides RESUMABLE, a file of code may have moved, and a Python object has to be given again. The env's spaces are
    still checked against the checkpoint.
    """
    names_code = key[-1] in ("id", "encoder", "yardstick", "extra_loss", "expert") or "wrappers" in key
    is_file = names_code and "kwargs" not in key and isinstance(saved_value, str) and names.is_file(saved_value)
    return ".".join(key[:2]) in RESUMABLE or is_file or is_unsaved(saved_value)


def _named_wrappers(key: KeyPath, entries: list[WrapperEntry]) -> list[NamedCode]:
    return [NamedCode(key, wrapper_parts(entry)[0], "wrapper") for entry in entries]


def _named_servers(key: KeyPath, option: Any) -> Iterator[NamedCode]:
    if isinstance(option, dict):
        for name, inner in option.items():
            yield from _named_servers((*key, name), inner)
    elif isinstance(option, str) and "://" in option and key[-1] not in ("notes", "description"):
        yield NamedCode(key, option, "server")


def _how_to_change(key: KeyPath, saved: Config) -> str:
    dotted = ".".join(key)
    if saved.train.warm_start and dotted.startswith(_FIXED_BY_WEIGHTS):
        advice = "start a new run for that, on new weights"
    else:
        advice = "start a new run for that, with --config RUN_DIR/config.yaml --train.run_dir NEW_DIR and your changes"
    if not (dotted.startswith(_FIXED_BY_WEIGHTS) or saved.imitation.source):
        condition = ", if the env's spaces stay the same" * (key[0] in ("env", "curriculum"))
        advice += f". Add --train.warm_start RUN_DIR to begin on this run's weights{condition}"
    return f"{dotted} cannot change on a resume; {advice}. What can change: {', '.join(RESUMABLE)}"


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


def _absolute_wrappers(wrappers: list[WrapperEntry]) -> list[WrapperEntry]:
    return [
        names.with_absolute_path(entry)
        if isinstance(entry, str)
        else {names.with_absolute_path(key): args for key, args in entry.items()}
        for entry in wrappers
    ]
