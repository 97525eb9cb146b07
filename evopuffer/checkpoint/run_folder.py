"""The files of a run folder, and holding one for a single trainer."""

import contextlib
import itertools
import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from evopuffer.checkpoint.files import PARTIAL, write_whole
from evopuffer.checkpoint.formats import DAMAGE, check_version
from evopuffer.config.loading import dump_config
from evopuffer.config.names import short_name
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError, EvopufferError

FORMAT_VERSION = 1
_FORMAT_LINE = "# evopuffer run format "

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
GENERATIONS = "generations.jsonl"
LINEAGE = "lineage.jsonl"
LOGS = (METRICS, GENERATIONS, LINEAGE)
SUMMARY = "summary.json"
FITNESS_PLOT = "fitness.png"
WINNER = Path("best", "policy.safetensors")
WINNER_CONFIG = Path("best", "config.yaml")
WINNER_REPLAY = Path("best", "replay.yaml")
MEMBERS = Path("members")
CHECKPOINTS = Path("checkpoints")
TRACKERS = Path("trackers")
PLOTS = Path("plots")
_LOCK = ".lock"


def member_file(number: int) -> Path:
    return MEMBERS / f"{number}.safetensors"


def owns(folder: Path, path: Path) -> bool:
    """Whether the path is one of the run's own files, or lies among them."""
    own = (
        CONFIG,
        *LOGS,
        SUMMARY,
        FITNESS_PLOT,
        WINNER,
        WINNER_CONFIG,
        WINNER_REPLAY,
        MEMBERS,
        CHECKPOINTS,
        TRACKERS,
        _LOCK,
    )
    return any(path.resolve().is_relative_to((folder / name).resolve()) for name in own)


def has_gone_on(folder: Path) -> bool:
    """Since its winner was picked."""
    with contextlib.suppress(*DAMAGE):
        return (folder / GENERATIONS).read_bytes().count(b"\n") > json.loads((folder / SUMMARY).read_bytes())[
            "generations"
        ]
    return False


def check_is_run(folder: Path) -> None:
    try:
        with (folder / CONFIG).open(encoding="utf-8-sig", errors="replace") as file:
            first_line = file.readline(100)
    except (OSError, ValueError):
        raise ConfigError(f"'{folder}' is not a run folder: it has no readable {CONFIG}") from None
    if version := re.match(_FORMAT_LINE + r"(\d+)", first_line):
        check_version(folder, "run", int(version[1]), FORMAT_VERSION)


def check_is_free(folder: Path) -> None:
    # What a run that was killed before it wrote anything leaves is no reason to refuse the folder.
    leftovers = (_LOCK, CONFIG + PARTIAL)
    try:
        if folder.exists() and (not folder.is_dir() or any(each.name not in leftovers for each in folder.iterdir())):
            resume = ", or continue its run with --resume" if (folder / CONFIG).exists() else ""
            raise ConfigError(f"the run folder '{folder}' is already in use; give another with --train.run_dir{resume}")
    except (OSError, ValueError) as error:
        raise _unusable(folder, error) from error


@contextmanager
def claim(config: Config) -> Iterator[Path]:
    """Create and hold the folder of a new run. Of two runs that race for one folder, only one gets it."""
    folder = Path(config.train.run_dir or "runs").expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not config.train.run_dir:
            folder = _new_subfolder(folder, config.env.id)
    except OSError as error:
        raise _unusable(folder, error) from error
    with hold(folder):
        check_is_free(folder)
        yield folder


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process ends, however that happens."""
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ConfigError(f"the run folder '{folder}' is in use by another trainer") from None
    except OSError as error:
        raise _unusable(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def write_config(folder: Path, config: Config) -> None:
    write_whole(folder / CONFIG, f"{_FORMAT_LINE}{FORMAT_VERSION}\n{dump_config(config)}".encode())


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Of a log. A last line that is still being written is left out."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except DAMAGE:
            raise EvopufferError(f"{path} is damaged at line {number}") from None
    return rows


def ends_in_mid_line(path: Path) -> bool:
    return path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")


def _new_subfolder(parent: Path, env_id: str) -> Path:
    name = re.sub(r"[^\w-]+", "-", short_name(env_id))[:80] + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        folder = parent / (name if attempt == 1 else f"{name}-{attempt}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _unusable(folder: Path, error: Exception) -> ConfigError:
    return ConfigError(f"cannot use '{folder}' as the run folder: {getattr(error, 'strerror', error)}")
