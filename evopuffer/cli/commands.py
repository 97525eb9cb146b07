"""What each command does. Imports are late, so that `--help` is answered at once."""

import json
from argparse import Namespace
from typing import TYPE_CHECKING

import evopuffer
from evopuffer.cli.overrides import parse_overrides
from evopuffer.errors import ConfigError

if TYPE_CHECKING:
    from evopuffer.api import Result

Overrides = list[tuple[str, str]]


def train(options: Namespace, overrides: Overrides) -> None:
    if options.resume is None:
        result = evopuffer.train(_config(options, overrides))
    elif options.env_id or options.config:
        raise ConfigError("--resume takes the env and the config from the run folder; give neither")
    else:
        changes = {".".join(key): value for key, value in parse_overrides(overrides).items()}
        result = evopuffer.resume(options.resume, changes)
    if options.profile:
        _print_profile(result)


def check(options: Namespace, overrides: Overrides) -> None:
    config = _config(options, overrides)
    from evopuffer.checkup.report import check_env

    check_env(config)


def evaluate(options: Namespace, overrides: Overrides) -> None:
    result = evopuffer.evaluate(options.run_dir, options.episodes, member=options.member, seed=options.seed)
    error = f" ±{result.standard_error:.3g}" if options.episodes > 1 else ""
    print(f"mean return {result.mean:.6g}{error} over {options.episodes} fresh greedy episodes")
    print(f"worst {min(result.returns):.6g}, best {max(result.returns):.6g}")
    if result.capped:
        print(f"{result.capped} of them were cut off unfinished; see fitness.max_episode_steps")


def _config(options: Namespace, overrides: Overrides) -> "evopuffer.Config":
    if options.env_id:
        if options.env_id.endswith((".yaml", ".yml")):
            raise ConfigError(f"'{options.env_id}' is not an env; a file is given as --config {options.env_id}")
        overrides = [("env.id", options.env_id), *overrides]
    from evopuffer.config.loading import load_config

    return load_config({} if options.config is None else options.config, parse_overrides(overrides))


def _print_profile(result: "Result") -> None:
    from evopuffer.checkpoint.run_folder import SUMMARY
    from evopuffer.cluster.joining import is_main_process

    if is_main_process():
        parts = json.loads((result.run_dir / SUMMARY).read_text()).get("profile", {})
        parts["other"] = max(result.seconds - sum(parts.values()), 0)
        print(f"\n{'part':10} {'seconds':>8} {'share':>6}")
        for part, seconds in parts.items():
            print(f"{part:10} {seconds:8.2f} {seconds / sum(parts.values()):6.1%}")
