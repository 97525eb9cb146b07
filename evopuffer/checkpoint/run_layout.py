"""The files of a run folder, and claiming one for a new run."""

import contextlib
import itertools
import re
import time
from pathlib import Path

from evopuffer.config.loading import dump_config
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError

FORMAT_VERSION = 1

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
GENERATIONS = "generations.jsonl"
LINEAGE = "lineage.jsonl"
SUMMARY = "summary.json"
FITNESS_PLOT = "fitness.png"
WINNER = Path("best", "policy.safetensors")
MEMBERS = Path("members")


def member_file(number: int) -> Path:
    return MEMBERS / f"{number}.safetensors"


def check_free(config: Config) -> None:
    """Fail early, before the slow part of starting up. `claim` has the last word."""
    if config.train.run_dir is None:
        return
    folder = Path(config.train.run_dir).expanduser()
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise _in_use(folder)
    except (OSError, ValueError) as error:
        raise _unusable(folder, error) from error


def claim(config: Config) -> Path:
    """Create the run's folder with its config. Of two runs that race for one folder, only one gets it."""
    given = config.train.run_dir
    folder = Path(given).expanduser() if given else Path("runs")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not given:
            folder = _new_subfolder(folder, config.env.id)
        with (folder / CONFIG).open("x", encoding="utf-8") as file:
            file.write(f"# evopuffer run format {FORMAT_VERSION}\n{dump_config(config)}")
    except FileExistsError:
        raise _in_use(folder) from None
    except OSError as error:
        raise _unusable(folder, error) from error
    return folder


def _new_subfolder(parent: Path, env_id: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", env_id)[:80] + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _in_use(folder: Path) -> ConfigError:
    return ConfigError(f"the run folder '{folder}' is already in use; give another with --train.run_dir")


def _unusable(folder: Path, error: Exception) -> ConfigError:
    return ConfigError(f"cannot use '{folder}' as the run folder: {getattr(error, 'strerror', error)}")
