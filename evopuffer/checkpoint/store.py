"""A run's checkpoints: adding one safely, keeping the last few and the best, and finding the newest whole one."""

import contextlib
import math
import re
import shutil
from pathlib import Path

from evopuffer.checkpoint.files import PARTIAL, sync_folder, write_whole, writing
from evopuffer.checkpoint.population_file import Checkpoint, DamagedCheckpointError, checkpoint_files, read_checkpoint
from evopuffer.errors import EvopufferError, warn

BEST = "best.txt"
_NAME = re.compile(r"(\d+)-generation-\d+")
_Merit = tuple[int, float]


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._damaged: set[Path] = set()
        self._best: tuple[_Merit, Path | None] | None = None

    def newest(self) -> Checkpoint | None:
        """None if there has never been one. Reading changes nothing on disk."""
        for path in reversed(self._saved()):
            try:
                return read_checkpoint(path)
            except DamagedCheckpointError as error:
                warn(f"{error}; falling back to the one before")
                self._damaged.add(path)
        if self._damaged:
            raise EvopufferError(f"every checkpoint in {self._folder} is damaged")
        return None

    def add(self, checkpoint: Checkpoint, keep: int) -> None:
        """Older checkpoints are touched only once the new one is whole on disk."""
        best_merit, best = self._best or self._find_best()
        serial = 1 + max(map(_serial, self._saved()), default=0)
        path = self._folder / f"{serial:06d}-generation-{checkpoint.progress.generation}"
        self._write(checkpoint, path)

        if (merit := _merit(checkpoint)) and merit >= best_merit:
            best_merit, best = merit, path
            write_whole(self._folder / BEST, f"{path.name}\n".encode(), sync=False)
        self._best = best_merit, best
        for old in [each for each in self._saved() if each not in self._damaged][:-keep]:
            if old != best:
                # Renamed first, so that a half-deleted one is never taken for a checkpoint.
                shutil.rmtree(old.rename(old.with_name(old.name + PARTIAL)))

    def _write(self, checkpoint: Checkpoint, path: Path) -> None:
        partial = path.with_name(path.name + PARTIAL)
        for leftover in self._folder.glob(f"*-generation-*{PARTIAL}"):
            shutil.rmtree(leftover)
        try:
            with writing(path):
                partial.mkdir(parents=True)
                for name, content in checkpoint_files(checkpoint).items():
                    write_whole(partial / name, content)
                sync_folder(partial)
                partial.rename(path)
                sync_folder(self._folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _saved(self) -> list[Path]:
        return sorted((path for path in self._folder.glob("*") if _NAME.fullmatch(path.name)), key=_serial)

    def _find_best(self) -> tuple[_Merit, Path | None]:
        best: tuple[_Merit, Path | None] = ((0, -math.inf), None)
        for path in self._saved():
            with contextlib.suppress(EvopufferError):
                if (merit := _merit(read_checkpoint(path))) and merit >= best[0]:
                    best = merit, path
        return best


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _merit(checkpoint: Checkpoint) -> _Merit | None:
    """A later stage beats any fitness on an earlier one. In mid-generation, the weights have not earned the fitness."""
    progress = checkpoint.progress
    return (progress.stage, max(progress.fitness.values())) if progress.fitness and not progress.unfinished else None
