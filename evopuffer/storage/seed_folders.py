"""The folder of `--seeds`: a list of the seeds, and an ordinary run folder for each."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from evopuffer.errors import ConfigError
from evopuffer.storage import run_folder
from evopuffer.storage.files import DAMAGE, check_version, write_atomically

SEEDS = "seeds.json"
FORMAT_VERSION = 1


def write_seeds(folder: Path, seeds: Sequence[int], results: dict[str, object] | None = None) -> None:
    content = {"format_version": FORMAT_VERSION, "seeds": list(seeds), **(results or {})}
    write_atomically(folder / SEEDS, json.dumps(content, indent=2).encode() + b"\n")


def read_seeds(folder: Path) -> list[int]:
    """Return the folder's seeds, or none if it is any other kind of folder."""
    try:
        content = json.loads((folder / SEEDS).read_bytes())
        check_version(folder / SEEDS, "list of seeds", content["format_version"], FORMAT_VERSION)
        return [int(seed) for seed in content["seeds"]]
    except OSError:
        return []
    except DAMAGE as error:
        raise ConfigError(f"{folder / SEEDS} is damaged ({type(error).__name__}: {error})") from None


def read_pending_changes(folder: Path) -> dict[str, Any]:
    """Return the changes of a resume that has not yet reached every seed. `read_seeds` has checked the file."""
    return dict(json.loads((folder / SEEDS).read_bytes()).get("changes", {}))


def run_of(folder: Path, seed: int) -> Path:
    return folder / f"seed-{seed}"


def has_started(folder: Path, seed: int) -> bool:
    return (run_of(folder, seed) / run_folder.CONFIG).exists()


def runs_in(folder: Path) -> list[Path]:
    """Return the runs of the seeds that have started, or the folder itself if it has none."""
    return [run_of(folder, seed) for seed in read_seeds(folder) if has_started(folder, seed)] or [folder]
