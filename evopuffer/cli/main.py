"""The `evopuffer` command."""

import argparse
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

import evopuffer
from evopuffer.cli.overrides import parse_overrides, split_overrides
from evopuffer.errors import ConfigError, EvopufferError, Stopped

_FLAGS = ("--help", "--config", "--resume")
_TRAIN_USAGE = """%(prog)s [ENV_ID] [--config FILE] [--section.key VALUE ...]
       %(prog)s --resume RUN_DIR [--train.total_steps N]"""
_TRAIN_EXAMPLES = """\
Any setting can be given as --section.key VALUE; docs/config.md lists them.

examples:
  evopuffer train CartPole-v1
  evopuffer train --config ppo.yaml --train.seed 1 --population.size 16
  evopuffer train Pendulum-v1 --network.hidden 128,128 --env.kwargs.g 9.81
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits with 0 on success, 2 for bad input, 1 for a run that failed, and 128 + N on signal N."""
    signal.signal(signal.SIGTERM, _stop)
    try:
        rest, overrides = split_overrides(sys.argv[1:] if arguments is None else arguments, _FLAGS)
        _train(_parser().parse_args(rest), overrides)
    except (EvopufferError, OSError, MemoryError) as error:
        process = f" in process {os.environ.get('RANK')}" if os.environ.get("WORLD_SIZE", "1") != "1" else ""
        print(f"error{process}: {str(error) or 'out of memory'}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except Stopped as stop:
        if stop.folder:
            program = "evopuffer" if shutil.which("evopuffer") else f"{shlex.quote(sys.executable)} -m evopuffer"
            print(
                f"{stop}; continue with:\n  {program} train --resume {shlex.quote(str(stop.folder))}", file=sys.stderr
            )
        return 128 + stop.signal
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _stop(number: int, frame: FrameType | None) -> None:
    """For start-up. Once it trains, the run takes the signal itself, to save first."""
    raise Stopped(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="evopuffer", description="An evolutionary population-based PPO trainer.")
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser(
        "train",
        help="evolve a population on an env",
        description="Evolve a population of PPO agents, and leave the best policy in a run folder.",
        usage=_TRAIN_USAGE,
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    train.add_argument("env_id", nargs="?", metavar="ENV_ID", help="a Gymnasium id, module:Id-v0 or native/cartpole")
    train.add_argument("--config", metavar="FILE", help="a YAML file: as given, in ./configs, or bundled")
    train.add_argument("--resume", metavar="RUN_DIR", help="continue a run from its newest checkpoint")
    return parser


def _train(options: argparse.Namespace, overrides: list[tuple[str, str]]) -> None:
    # As under `python -m`, so that `module:Id` finds a module in the current folder.
    sys.path.append(str(Path.cwd()))
    if options.resume is not None:
        if options.env_id or options.config:
            raise ConfigError("--resume takes the env and the config from the run folder; give neither")
        evopuffer.resume(options.resume, {".".join(key): value for key, value in parse_overrides(overrides).items()})
        return
    if options.env_id:
        if options.env_id.endswith((".yaml", ".yml")):
            raise ConfigError(f"'{options.env_id}' is not an env; a file is given as --config {options.env_id}")
        overrides = [("env.id", options.env_id), *overrides]
    # Imported here, so that `--help` is answered at once.
    from evopuffer.config.loading import load_config

    config = load_config({} if options.config is None else options.config, parse_overrides(overrides))
    evopuffer.train(config)
