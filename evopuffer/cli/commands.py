"""One function for each command. Imports are lazy, so that `--help` starts fast."""

import gc
import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any

import evopuffer
from evopuffer.cli.arguments import parse_overrides
from evopuffer.errors import ConfigError
from evopuffer.text import escape_controls

if TYPE_CHECKING:
    from evopuffer.trainer import Result

Overrides = list[tuple[str, str]]


def train(options: Namespace, overrides: Overrides) -> None:
    if options.resume is not None and (options.env_id or options.config or options.seeds):
        given = "the seeds from the folder; leave out --seeds" if options.seeds else ""
        raise ConfigError(f"--resume takes {given or 'the env and the config from the run folder; give neither'}")
    if options.seeds and any(key == "train.seed" for key, _ in overrides):
        raise ConfigError("give either --seeds or --train.seed")
    if options.seeds and options.profile:
        raise ConfigError("--profile is for one run; with --seeds, each run's summary.json has its profile")
    with _without_garbage_collection():
        config = _config(options, overrides) if options.resume is None else None
        import_module("evopuffer.runner")
        from evopuffer.cli import seeds
        from evopuffer.config.names import user_path
        from evopuffer.storage.seed_folders import read_seeds

    if config and options.seeds:
        seeds.train_seeds(config, options.seeds)
    elif not config and read_seeds(folder := user_path(options.resume)):
        seeds.resume_seeds(folder, _changes(overrides))
    else:
        result = evopuffer.train(config) if config else evopuffer.resume(options.resume, _changes(overrides))
        if options.profile:
            _print_profile(result)


def check(options: Namespace, overrides: Overrides) -> None:
    config = _config(options, overrides)
    from evopuffer.report.env_check import check_env

    check_env(config)


def evaluate(options: Namespace, overrides: Overrides) -> None:
    from evopuffer.cli.evaluation import print_evaluation

    print_evaluation(options, _changes(overrides))


def plot(options: Namespace, overrides: Overrides) -> None:
    plots = evopuffer.plot(options.run_dirs, options.out, by=options.by)
    print(f"report: {escape_controls(str(plots.report))}\nbeside it, as PNG and SVG: {', '.join(plots.figures)}")


def export(options: Namespace, overrides: Overrides) -> None:
    from evopuffer.config.names import user_path
    from evopuffer.export.formats import export_policy

    folder, out = user_path(options.run_dir), user_path(options.out)
    export_policy(folder, options.format, out, options.member, options.group, options.encoder, options.deterministic)
    print(f"wrote {escape_controls(str(out))}")


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Imports make many objects and little garbage, and are faster this way."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _changes(overrides: Overrides) -> dict[str, Any]:
    return {".".join(key): value for key, value in parse_overrides(overrides).items()}


def _config(options: Namespace, overrides: Overrides) -> "evopuffer.Config":
    if options.env_id:
        if options.env_id.endswith((".yaml", ".yml")):
            raise ConfigError(f"'{options.env_id}' is not an env; a file is given as --config {options.env_id}")
        overrides = [("env.id", options.env_id), *overrides]
    from evopuffer.storage.configs import read_config

    return read_config({} if options.config is None else options.config, parse_overrides(overrides))


def _print_profile(result: "Result") -> None:
    from evopuffer.run.cluster import is_main_process
    from evopuffer.storage.run_folder import SUMMARY

    if is_main_process():
        parts = json.loads((result.run_dir / SUMMARY).read_bytes()).get("profile", {})
        parts["other"] = max(result.seconds - sum(parts.values()), 0)
        print(f"\n{'part':10} {'seconds':>8} {'share':>6}")
        for part, seconds in parts.items():
            print(f"{part:10} {seconds:8.2f} {seconds / sum(parts.values()):6.1%}")
