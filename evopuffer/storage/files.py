"""Atomic writes, and the error handling that all stored formats have in common."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from evopuffer.errors import ConfigError, EvopufferError
from evopuffer.text import escape_controls

PARTIAL = ".partial"
DAMAGE = (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError, AssertionError, RecursionError)
"""Reading a truncated or altered file can raise any of these."""
# A file system that cannot sync a folder, as some network and FUSE ones cannot, answers with one of these.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Add the file's name to an OSError, such as that of a full disk, which by itself names none."""
    try:
        yield
    except OSError as error:
        raise EvopufferError(f"cannot write {escape_controls(str(path))}: {error.strerror}") from error


def write_atomically(path: Path, content: bytes, *, sync: bool = True) -> None:
    """Create or replace a regular file. `sync` can be off for a file that a resume writes again anyway.

    A link is refused and not followed, since one in a run folder from elsewhere could lead to any of the user's files.
    """
    partial = path.with_name(path.name + PARTIAL)
    with writing(path):
        if path.is_symlink() or _is_special(path):
            raise EvopufferError(
                f"cannot write {escape_controls(str(path))}: it is a link, a pipe or a device; move it away"
            )
        try:
            # A partial file from an earlier write may be a link too, so it is removed and not opened.
            partial.unlink(missing_ok=True)
            with partial.open("wb") as file:
                file.write(content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
            if sync:
                sync_folder(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_output(path: Path, content: bytes) -> None:
    """Write to a path that the user typed. As in a shell, a link is followed, and a pipe or a device is written to."""
    with writing(path):
        if _is_special(path):
            path.write_bytes(content)
            return
    write_atomically(Path(os.path.realpath(path)) if path.is_symlink() else path, content)


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, so that new and renamed files survive a power cut."""
    try:
        # Windows cannot open a folder, and says EACCES.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise


def check_version(path: Path, kind: str, version: int, newest: int) -> None:
    if version > newest:
        raise ConfigError(
            f"{path} has {kind} format {version}, and this version of evopuffer reads up to {newest}; upgrade it"
        )


def _is_special(path: Path) -> bool:
    return path.exists() and not (path.is_file() or path.is_dir())
