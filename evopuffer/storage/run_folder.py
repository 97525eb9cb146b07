"""Names the files of a run folder, and creates and locks the folder so that only one trainer uses it."""

import contextlib
import errno
import itertools
import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

from evopuffer import checksums
from evopuffer.config.loading import dump_config
from evopuffer.config.names import short_name, user_path
from evopuffer.config.schema import Config
from evopuffer.errors import ConfigError, warn
from evopuffer.storage import migrations
from evopuffer.storage.files import PARTIAL, check_version, write_atomically, writing

_FORMAT_LINE = "# evopuffer run format "
_FOLDER_LINE = "# trained in "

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
LOG_COPIES = CHECKPOINTS / "logs"
TRACKERS = Path("trackers")
PLOTS = Path("plots")
_LOCK, _LEASE = ".lock", ".lease"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
# A lease that its holder has not renewed for this long is taken over.
_LEASE_SECONDS = 20


def member_file(number: int) -> Path:
    return MEMBERS / f"{number}.safetensors"


def owns(folder: Path, path: Path) -> bool:
    """Return whether the path is one of the run's own files, or lies in one of its subfolders."""
    files = (CONFIG, *LOGS, SUMMARY, FITNESS_PLOT, WINNER, WINNER_CONFIG, WINNER_REPLAY)
    names = (*files, MEMBERS, CHECKPOINTS, TRACKERS, _LOCK, _LEASE)
    return any(path.resolve().is_relative_to((folder / name).resolve()) for name in names)


def format_of(folder: Path) -> int | None:
    """Return the version in the first line of config.yaml, or None if evopuffer did not write that line."""
    version = re.match(_FORMAT_LINE + r"(\d+)", _header(folder)[0])
    return int(version[1]) if version else None


def trained_in(folder: Path) -> Path | None:
    """Return the working directory in which the run was started, if its config.yaml says."""
    with contextlib.suppress(ValueError, TypeError):
        return Path(json.loads(_header(folder)[1].removeprefix(_FOLDER_LINE)))
    return None


def check_is_run(folder: Path) -> None:
    """A folder is a run if evopuffer wrote its config.yaml, or if it has one of evopuffer's checkpoints."""
    if (version := format_of(folder)) is not None:
        check_version(folder, "run", version, migrations.RUN_FORMAT)
    elif runs := sorted(folder.glob(f"seed-*/{CONFIG}")):
        raise ConfigError(f"'{folder}' holds a run for each seed; give one of them, such as '{runs[0].parent}'")
    elif not _header(folder)[0] and not _has_checkpoints(folder):
        raise ConfigError(f"'{folder}' is not a run folder: it has no readable {CONFIG}")
    elif not _has_checkpoints(folder):
        raise ConfigError(f"'{folder}' is not a run folder: its {CONFIG} was not written by evopuffer")


def check_is_free(folder: Path) -> None:
    # A run that was killed before it wrote anything leaves these files, and its folder still counts as free.
    leftovers = (_LOCK, _LEASE, CONFIG + PARTIAL)
    try:
        if folder.exists() and (not folder.is_dir() or any(path.name not in leftovers for path in folder.iterdir())):
            resume = ", or continue its run with --resume" if (folder / CONFIG).exists() else ""
            raise ConfigError(f"the run folder '{folder}' is already in use; give another with --train.run_dir{resume}")
    except (OSError, ValueError) as error:
        raise _unusable(folder, error) from error


@contextmanager
def claim(config: Config, working_directory: Path) -> Iterator[Path]:
    """Create and lock the folder of a new run. Of two runs that race for one folder, only one gets it.

    The path is yielded as the user would write it in `working_directory`.
    """
    folder = user_path(config.train.run_dir or "runs")
    try:
        (working_directory / folder).mkdir(parents=True, exist_ok=True)
        if not config.train.run_dir:
            folder /= _new_subfolder(working_directory / folder, config.env.id).name
    except OSError as error:
        raise _unusable(folder, error) from error
    with hold(working_directory / folder):
        check_is_free(working_directory / folder)
        yield folder


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Lock a run folder. The lock does not outlast its process, however that ends."""
    try:
        lock = _acquired_lock(folder)
    except Timeout:
        raise ConfigError(f"the run folder '{folder}' is in use by another trainer") from None
    except OSError as error:
        raise _unusable(folder, error) from error
    try:
        yield
    finally:
        lock.release()


def write_config(folder: Path, config: Config, working_directory: Path) -> None:
    header = (
        f"{_FORMAT_LINE}{migrations.RUN_FORMAT}, {checksums.PLACEHOLDER}\n"
        f"{_FOLDER_LINE}{json.dumps(str(working_directory))}\n"
    )
    write_atomically(folder / CONFIG, checksums.with_checksum((header + dump_config(config)).encode()))


def write_winner_config(path: Path, settings: Mapping[str, Any], description: str) -> None:
    """Write WINNER_CONFIG or WINNER_REPLAY. `description` completes the file's comment on itself."""
    header = (
        f"# evopuffer config format {migrations.RUN_FORMAT}, {checksums.PLACEHOLDER}\n"
        f"# A single agent on a new seed, {description}.\n"
    )
    with writing(path):
        path.parent.mkdir(exist_ok=True)
    write_atomically(path, checksums.with_checksum((header + dump_config(settings)).encode()))


def _acquired_lock(folder: Path) -> BaseFileLock:
    # Without flock, filelock would leave a marker file, which a job that is requeued on another machine never clears.
    lock: BaseFileLock = FileLock(folder / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=0)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        lock = SoftFileLease(folder / _LEASE, lease_duration=_LEASE_SECONDS, on_compromise=_exit_if_taken_over)
        lock.acquire(timeout=1.5 * _LEASE_SECONDS)
    return lock


def _exit_if_taken_over(loss: LeaseCompromise) -> None:
    """A trainer that was suspended may wake to find another in its folder, and then must not even save."""
    if loss.reason == "owner-changed":
        warn(f"another trainer has taken over '{Path(loss.lock_file).parent}', so this one ends")
        os._exit(1)


def _header(folder: Path) -> tuple[str, str]:
    try:
        with (folder / CONFIG).open(encoding="utf-8-sig", errors="replace") as file:
            return file.readline(100), file.readline(50_000)
    except (OSError, ValueError):
        return "", ""


def _has_checkpoints(folder: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return any((folder / CHECKPOINTS).glob("*-generation-*/members.safetensors"))
    return False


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
