"""Run `evopuffer train --seeds`: one run after another, and then their mean score with its interval."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import evopuffer
from evopuffer.config.changes import (
    by_key_path,
    changed_keys,
    for_resumed_run,
    keys_to_give_again,
    with_absolute_paths,
    with_changes,
)
from evopuffer.config.loading import load_config
from evopuffer.config.names import user_path
from evopuffer.config.resolver import EnvFacts, resolve
from evopuffer.config.schema import Config
from evopuffer.config.sections import MOST_STEPS
from evopuffer.config.yaml_reader import KeyPath
from evopuffer.envs.lookup import find_adapters, shared_instance
from evopuffer.errors import ConfigError, Stopped
from evopuffer.estimates import Estimate, format_interval
from evopuffer.report.record import RunRecord, grouped_for_scores
from evopuffer.report.run_log import finite
from evopuffer.run.cluster import Cluster, is_alone
from evopuffer.run.env_facts import FEWEST_STEPS_IN_TIME, kind_of_env
from evopuffer.storage import run_folder, seed_folders
from evopuffer.storage.stored_run import check_code, stored_config
from evopuffer.text import counted, escape_controls, format_number

# These changes of a resume decide the scores, so they have to reach every seed even if the command is interrupted.
_SCORE_SETTINGS = ("train.total_steps", "train.max_seconds", "train.target_fitness", "train.precision", "fitness.")


def train_seeds(config: Config, seeds: Sequence[int]) -> None:
    """Start the runs. On a folder that holds some of them already, go on with those and add the others."""
    _check_is_alone()
    folder = user_path(config.train.run_dir or "")
    if not (config.train.run_dir and seed_folders.read_seeds(folder)):
        with run_folder.claim(config, Path.cwd()) as folder:
            seed_folders.write_seeds(folder, seeds)
            return _run_all(folder, seeds, config, {})
    with run_folder.hold(folder.absolute()):
        earlier = seed_folders.read_seeds(folder)
        if started := [seed for seed in earlier if seed_folders.has_started(folder, seed)]:
            _check_same_settings(config, folder, started)
        seeds = list(dict.fromkeys([*earlier, *seeds]))
        seed_folders.write_seeds(folder, seeds)
        secrets = {key: _value_at(config, key) for key in keys_to_give_again(config)}
        return _run_all(folder, seeds, config, secrets)


def resume_seeds(folder: Path, changes: Mapping[str, Any]) -> None:
    """Go on with every seed. One that has not started takes the config of the first."""
    _check_is_alone()
    with run_folder.hold(folder.absolute()):
        seeds = seed_folders.read_seeds(folder)
        if not seed_folders.has_started(folder, seeds[0]):
            raise ConfigError(f"no run in '{folder}' has started; give the first command again")
        changes = seed_folders.read_pending_changes(folder) | dict(changes)
        first, *others = seed_folders.runs_in(folder)
        config = for_resumed_run(stored_config(first), by_key_path(changes))
        if len(others) + 1 < len(seeds):
            check_code(first, config)
        if pending := {key: _value_at(config, key) for key in changes if key.startswith(_SCORE_SETTINGS)}:
            seed_folders.write_seeds(folder, seeds, {"changes": pending})
        _run_all(folder, seeds, config, changes)


def _check_same_settings(config: Config, folder: Path, started: Sequence[int]) -> None:
    unmeasured = resolve(config)
    with shared_instance(unmeasured.env) as instance:
        kind = kind_of_env(unmeasured, find_adapters(unmeasured, instance=instance).training, Cluster())
    free_keys = {("train", "run_dir"), *_measured_keys(config, kind)}
    for seed in started:
        stored = stored_config(seed_folders.run_of(folder, seed))
        wanted = resolve(with_absolute_paths(_for_seed(config, folder, seed)), kind)
        for key, before, now in changed_keys(stored, wanted):
            if key not in free_keys:
                raise ConfigError(
                    f"the runs in '{folder}' have {'.'.join(key)} {before}, and not {now}; "
                    "give another --train.run_dir, or continue them with --resume"
                )


def _measured_keys(typed: Config, kind: EnvFacts) -> set[KeyPath]:
    """Return the keys whose values come from what a run measures on its env."""
    extremes = [replace(kind, action_scale=1.0, has_perfect_information=True)]
    if typed.train.has_only_a_time_limit:
        extremes += [replace(kind, steps_in_time=steps) for steps in (FEWEST_STEPS_IN_TIME, MOST_STEPS)]
    return {key for facts in extremes for key, _, _ in changed_keys(resolve(typed, kind), resolve(typed, facts))}


def _value_at(config: Config, dotted: str) -> Any:
    return reduce(getitem, dotted.split("."), config.model_dump())


def _check_is_alone() -> None:
    if not is_alone():
        raise ConfigError("--seeds runs in one process; under a launcher, start each seed with --train.seed")


def _for_seed(config: Config, folder: Path, seed: int) -> Config:
    return load_config(config, {("train", "seed"): seed, ("train", "run_dir"): seed_folders.run_of(folder, seed)})


def _run_all(folder: Path, seeds: Sequence[int], config: Config, changes: Mapping[str, Any]) -> None:
    """`config` is for the seeds that have not started, and `changes` for the others. The caller holds the folder."""
    try:
        for place, seed in enumerate(seeds, 1):
            print("\n" * (place > 1) + f"seed {seed}, {place} of {len(seeds)}", flush=True)
            if seed_folders.has_started(folder, seed):
                evopuffer.resume(seed_folders.run_of(folder, seed), changes)
            else:
                # The seeds share what the first has measured, or they would differ in more than their seed.
                if place > 1:
                    config = with_changes(stored_config(seed_folders.run_of(folder, seeds[0])), by_key_path(changes))
                evopuffer.train(_for_seed(config, folder, seed))
    except Stopped as stop:
        stop.folder = folder if seed_folders.has_started(folder, seeds[0]) else None
        raise
    _summarize(folder, seeds)
    print(f"report: {escape_controls(str(evopuffer.plot(folder).report))}")


def _summarize(folder: Path, seeds: Sequence[int]) -> None:
    """Print and save the scores, with a mean for each group of runs that have the same settings and stage."""
    runs = [RunRecord.read(seed_folders.run_of(folder, seed)) for seed in seeds]
    print(f"\nscores by seed: {', '.join(format_number(_score(run)) for run in runs)}")
    results: dict[str, Any] = {"scores": list(map(_score, runs))}
    if runs[0].config.curriculum.resolved_stages():
        results["stages"] = [run.stage for run in runs]
        print(f"stages by seed: {', '.join(map(str, results['stages']))}")
    groups = grouped_for_scores(runs)
    if len(groups) > 1:
        print("the runs are not all alike, so there is no mean over all of them")
    results |= dict.fromkeys(Estimate._fields) | {"groups": []}
    for label, group in groups.items():
        known = list(filter(math.isfinite, map(_score, group)))
        estimate = Estimate.of(known)
        results["groups"].append({"seeds": [run.config.train.seed for run in group], **estimate._asdict()})
        mean = format_interval(estimate.mean, estimate.interval)
        line = f"mean over {counted(len(known), 'seed')}{', with its 95% interval' * (len(known) > 1)}: {mean}"
        if len(groups) == 1:
            results |= estimate._asdict()
        print(line if len(groups) == 1 else f"{escape_controls(label)}\n  {line}")
    seed_folders.write_seeds(folder, seeds, finite(results))


def _score(run: RunRecord) -> float:
    score = (run.summary or {}).get("score")
    return math.nan if score is None else score
