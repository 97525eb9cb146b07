"""The commands and their flags."""

import argparse
from typing import Any

FLAGS = ("--help", "--config", "--resume", "--profile")
"""Of `train` and `check`, whose other long options are settings."""

_ENV_HELP = "a Gymnasium id, module:Id-v0, file.py:ClassOrFactory or native/cartpole"
_CONFIG_HELP = "a YAML file: as given, in ./configs, or bundled"
_TRAIN_USAGE = """%(prog)s [ENV_ID] [--config FILE] [--section.key VALUE ...] [--profile]
       %(prog)s --resume RUN_DIR [--train.total_steps N]"""
_TRAIN_EXAMPLES = """\
Any setting can be given as --section.key VALUE; docs/config.md lists them.

examples:
  evopuffer train CartPole-v1
  evopuffer train --config ppo.yaml --train.seed 1 --population.size 16
  evopuffer train Pendulum-v1 --network.hidden 128,128 --env.kwargs.g 9.81
"""


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="evopuffer", description="An evolutionary population-based PPO trainer.")
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False, **options)

    train = command(
        "train",
        "evolve a population on an env, and leave the best policy in a run folder",
        usage=_TRAIN_USAGE,
        epilog=_TRAIN_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    check = command(
        "check",
        "validate an env, measure it, and recommend settings",
        usage="%(prog)s [ENV_ID] [--config FILE] [--section.key VALUE ...]",
    )
    for each in (train, check):
        each.add_argument("env_id", nargs="?", metavar="ENV_ID", help=_ENV_HELP)
        each.add_argument("--config", metavar="FILE", help=_CONFIG_HELP)
    train.add_argument("--resume", metavar="RUN_DIR", help="continue a run from its newest checkpoint")
    train.add_argument("--profile", action="store_true", help="at the end, show what the time went to")

    evaluate = command("evaluate", "score a run's policy on fresh greedy episodes")
    evaluate.add_argument("run_dir", metavar="RUN_DIR")
    evaluate.add_argument("--episodes", type=int, default=100, metavar="N", help="default: 100")
    evaluate.add_argument("--member", type=int, metavar="N", help="in place of the winner")
    evaluate.add_argument("--seed", type=int, default=0, metavar="N", help="of the episodes")
    evaluate.add_argument(
        "--stage", type=_stage, metavar="N", help="of the curriculum, or 'all'; default: the one that was reached"
    )
    evaluate.add_argument("--opponent", metavar="NAME", help="in competition: random, or file.py:function")
    return top


def _stage(text: str) -> int | str:
    try:
        return text if text == "all" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"should be a number or 'all', not {text!r}") from None
