"""What each command does. Imports are late, so that `--help` is answered at once."""

import itertools
import json
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import evopuffer
from evopuffer.cli.overrides import parse_overrides
from evopuffer.errors import ConfigError

if TYPE_CHECKING:
    from evopuffer.api import Evaluation, Result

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
    def play(stage: int | None) -> "Evaluation":
        return evopuffer.evaluate(
            options.run_dir,
            options.episodes,
            member=options.member,
            seed=options.seed,
            stage=stage,
            opponent=options.opponent,
        )

    result = play(0 if options.stage == "all" else options.stage)
    from evopuffer.checkpoint.run_folder import CONFIG
    from evopuffer.config.loading import load_config
    from evopuffer.report.stages import stage_title
    from evopuffer.report.teams import team_lines

    course = load_config(Path(options.run_dir).expanduser() / CONFIG).curriculum.course()
    for each in itertools.chain([result], map(play, range(1, len(course) if options.stage == "all" else 0))):
        if each.stage is not None:
            print(("\n" if each is not result else "") + stage_title(course, each.stage))
        error = f" ±{each.standard_error:.3g}" if options.episodes > 1 else ""
        print(f"mean return {each.mean:.6g}{error} over {options.episodes} fresh greedy episodes")
        print(f"worst {min(each.returns):.6g}, best {max(each.returns):.6g}")
        for line in team_lines(each.group_returns, each.outcomes):
            print(line)
        if each.capped:
            print(f"{each.capped} of them were cut off unfinished; see fitness.max_episode_steps")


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
