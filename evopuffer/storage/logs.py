"""Appends to a run's three logs, and reads them back verified.

A checkpoint records how long each log was and its checksum, and a second copy of the logs lies beside the checkpoints.
So a save writes only the new rows, and a damaged log can be put back.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh64, xxh64_hexdigest

from evopuffer.errors import EvopufferError, warn
from evopuffer.storage import migrations
from evopuffer.storage.files import DAMAGE, write_atomically, writing
from evopuffer.storage.run_folder import GENERATIONS, LINEAGE, LOG_COPIES, LOGS, METRICS

Row = dict[str, Any]

# A row without one of these is damaged.
_REQUIRED_FIELDS = {
    METRICS: ("generation", "member", "steps", "fitness", "genes", "network", "parameters"),
    GENERATIONS: ("generation", "members", "steps", "evaluation_steps", "seconds"),
    LINEAGE: ("generation", "member", "parent", "mutations"),
}


class LogMark(NamedTuple):
    """How many bytes a log had when a checkpoint was saved, and their checksum."""

    size: int
    checksum: str
    text: str | None = None
    """The log itself, if the checkpoint holds it in place of the copy beside the checkpoints."""

    def to_json(self) -> Row:
        return {"size": self.size, "checksum": self.checksum}


class LogWriter:
    def __init__(self, folder: Path, contents: Mapping[str, bytes]) -> None:
        """Both copies of each log are set to `contents`, so that no row repeats after a resume."""
        self._folder = folder
        self._hashes = {name: xxh64(contents[name]) for name in LOGS}
        self._sizes = {name: len(contents[name]) for name in LOGS}
        self._uncopied = {name: bytearray() for name in LOGS}
        with writing(folder / LOG_COPIES):
            (folder / LOG_COPIES).mkdir(parents=True, exist_ok=True)
        for name in LOGS:
            write_atomically(folder / LOG_COPIES / name, contents[name])
            write_atomically(folder / name, contents[name], sync=False)

    def append(self, name: str, text: str) -> None:
        content = text.encode()
        with writing(self._folder / name), (self._folder / name).open("ab") as file:
            file.write(content)
        self._hashes[name].update(content)
        self._sizes[name] += len(content)
        self._uncopied[name] += content

    def save(self) -> dict[str, LogMark]:
        """Bring the copies up to date on disk, and return what a checkpoint has to record."""
        for name, content in self._uncopied.items():
            if content:
                path = self._folder / LOG_COPIES / name
                with writing(path), path.open("ab") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                content.clear()
        return {name: LogMark(self._sizes[name], self._hashes[name].hexdigest()) for name in LOGS}


def verified_log(folder: Path, name: str, mark: LogMark) -> bytes:
    """Return a log as it was at a checkpoint, from whichever copy of it is intact."""
    primary = _read(folder / name)[: mark.size]
    if xxh64_hexdigest(primary) == mark.checksum:
        return primary
    backup = mark.text.encode() if mark.text else _read(folder / LOG_COPIES / name)[: mark.size]
    if xxh64_hexdigest(backup) != mark.checksum:
        raise EvopufferError(f"{folder / name} is damaged or missing, and so is its copy among the checkpoints")
    warn(f"{folder / name} is damaged or missing; its copy among the checkpoints is used")
    return backup


def read_log(folder: Path, name: str, mark: LogMark | None) -> list[Row]:
    """Return a log's rows: those up to `mark` verified, and any later ones as they are."""
    content = _read(folder / name)
    verified = verified_log(folder, name, mark) if mark else b""
    if not content.startswith(verified):
        content = verified
    if content[-1:] not in (b"", b"\n"):
        warn(f"the last line of {folder / name} is half written, and is left out")
    return parse_rows(content, folder / name)


def read_rows(path: Path) -> list[Row]:
    """Return the rows of a log that this run is writing."""
    return parse_rows(_read(path), path)


def parse_rows(content: bytes, path: Path) -> list[Row]:
    """Parse a log's JSON lines, leaving out a last line that is still being written."""
    rows = []
    for number, line in enumerate(content.split(b"\n")[:-1], 1):
        if not line.strip():
            continue
        try:
            rows.append(migrations.upgraded_row(path.name, json.loads(line)))
        except DAMAGE:
            raise EvopufferError(f"{path} is damaged at line {number}") from None
        for field in _REQUIRED_FIELDS.get(path.name, ()):
            if field not in rows[-1]:
                raise EvopufferError(f"{path} is damaged at line {number}: it has no '{field}'")
    return rows


def _read(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""
