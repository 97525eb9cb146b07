"""Writing files so that none is ever seen half done."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evopuffer.errors import EvopufferError

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in an error such as a full disk, which by itself names none."""
    try:
        yield
    except OSError as error:
        raise EvopufferError(f"cannot write {path}: {error.strerror}") from error


def write_whole(path: Path, content: bytes, *, sync: bool = True) -> None:
    """`sync` can be off for a file that a resume writes again anyway."""
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
