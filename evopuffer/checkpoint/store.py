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


class CheckpointStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._damaged: set[Path] = set()
        self._best: tuple[float, Path | None] | None = None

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
        best_fitness, best = self._best or self._find_best()
        serial = 1 + max(map(_serial, self._saved()), default=0)
        path = self._folder / f"{serial:06d}-generation-{checkpoint.progress.generation}"
        self._write(checkpoint, path)

        # A checkpoint in mid-generation holds other weights than those that earned the last fitness.
        if checkpoint.progress.unfinished is None and _top_fitness(checkpoint) >= best_fitness:
            best_fitness, best = _top_fitness(checkpoint), path
            write_whole(self._folder / BEST, f"{path.name}\n".encode(), sync=False)
        self._best = best_fitness, best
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

    def _find_best(self) -> tuple[float, Path | None]:
        best: tuple[float, Path | None] = (-math.inf, None)
        for path in self._saved():
            with contextlib.suppress(EvopufferError):
                checkpoint = read_checkpoint(path)
                if checkpoint.progress.unfinished is None and _top_fitness(checkpoint) >= best[0]:
                    best = _top_fitness(checkpoint), path
        return best


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _top_fitness(checkpoint: Checkpoint) -> float:
    return max(checkpoint.progress.fitness.values(), default=-math.inf)
