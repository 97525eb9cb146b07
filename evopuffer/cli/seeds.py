"""Run `evopuffer train --seeds`: one run after another, and then their mean score with its interval."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import evopuffer
from evopuffer.config.loading import load_config
from evopuffer.config.names import user_path
from evopuffer.config.resolving import changed_keys, for_new_run
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError, Stopped
from evopuffer.estimates import Estimate, format_interval
from evopuffer.report.run_log import finite
from evopuffer.run.checkpoint import run_folder, seed_folders
from evopuffer.run.checkpoint.stored_run import stored_config
from evopuffer.run.distributed import is_alone
from evopuffer.text import counted, escape_controls, format_number


def train_seeds(config: Config, seeds: Sequence[int]) -> None:
    """Start the runs. On a folder that holds some of them already, go on with those and add the others."""
    _check_is_alone()
    folder = user_path(config.train.run_dir or "")
    if not (config.train.run_dir and (earlier := seed_folders.read_seeds(folder))):
        with run_folder.claim(config, Path.cwd()) as folder:
            seed_folders.write_seeds(folder, seeds)
        return _run_all(folder, seeds, config, {})
    for seed in (seed for seed in earlier if seed_folders.has_started(folder, seed)):
        seed_config = for_new_run(_for_seed(config, folder, seed), 1)
        for key, before, now in changed_keys(stored_config(seed_folders.run_of(folder, seed)), seed_config):
            if key != ("train", "run_dir"):
                raise ConfigError(
                    f"the runs in '{folder}' have {'.'.join(key)} {before}, and not {now}; "
                    "give another --train.run_dir, or continue them with --resume"
                )
    seed_folders.write_seeds(folder, seeds := list(dict.fromkeys([*earlier, *seeds])))
    return _run_all(folder, seeds, config, {})


def resume_seeds(folder: Path, changes: Mapping[str, Any]) -> None:
    _check_is_alone()
    seeds = seed_folders.read_seeds(folder)
    if not seed_folders.has_started(folder, seeds[0]):
        raise ConfigError(f"no run in '{folder}' has started; give the first command again")
    _run_all(folder, seeds, None, changes)


def _check_is_alone() -> None:
    if not is_alone():
        raise ConfigError("--seeds runs in one process; under a launcher, start each seed with --train.seed")


def _for_seed(config: Config, folder: Path, seed: int) -> Config:
    return load_config(config, {("train", "seed"): seed, ("train", "run_dir"): seed_folders.run_of(folder, seed)})


def _run_all(folder: Path, seeds: Sequence[int], config: Config | None, changes: Mapping[str, Any]) -> None:
    """Without a config, a seed that has not started takes that of the first seed's run."""
    scores = []
    try:
        with run_folder.hold(folder.absolute()):
            for place, seed in enumerate(seeds, 1):
                print("\n" * (place > 1) + f"seed {seed}, {place} of {len(seeds)}", flush=True)
                if seed_folders.has_started(folder, seed):
                    result = evopuffer.resume(seed_folders.run_of(folder, seed), changes)
                else:
                    base_config = config or stored_config(seed_folders.run_of(folder, seeds[0]))
                    result = evopuffer.train(_for_seed(base_config, folder, seed))
                scores.append(result.score)
    except Stopped as stop:
        if seed_folders.has_started(folder, seeds[0]):
            stop.folder = folder
        raise
    known = [score for score in scores if math.isfinite(score)]
    estimate = Estimate.of(known)
    seed_folders.write_seeds(folder, seeds, finite({"scores": scores, **estimate._asdict()}))
    print(f"\nscores by seed: {', '.join(map(format_number, scores))}")
    mean = format_interval(estimate.mean, estimate.interval)
    print(f"mean over {counted(len(known), 'seed')}{', with its 95% interval' * (len(known) > 1)}: {mean}")
    print(f"report: {escape_controls(str(evopuffer.plot(folder).report))}")
