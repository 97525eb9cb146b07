"""Numba decorators with the project's options and a cache that cannot go stale."""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
from numba.core import event

Function = TypeVar("Function", bound=Callable[..., Any])

# "numpy" makes a division by zero give inf in place of an exception, which also lets loops vectorize.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_kernels: list[Any] = []


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    with _own_cache() as can_cache:
        _kernels.append(numba.njit(cache=can_cache, **_OPTIONS)(function))
    return _kernels[-1]


def routine(function: Function) -> Function:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def c_function(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a function now, to be called through its `address`."""
    # Numba can cache only what it can find on disk, which a function typed at a prompt is not.
    on_disk = Path(function.__code__.co_filename).is_file()
    with _own_cache() as can_cache:
        return numba.cfunc(signature, cache=on_disk and can_cache, error_model="numpy")(function)


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """Say so at the first kernel that is not in the cache."""
    with event.install_listener("numba:compile", _Announcer()):
        yield


class _Announcer(event.Listener):  # type: ignore[misc]
    _has_spoken = False

    def on_start(self, compilation: Any) -> None:
        if not self._has_spoken and compilation.data["dispatcher"] in _kernels:
            self._has_spoken = True
            later = "later runs start at once" if _cache_folder() else "set NUMBA_CACHE_DIR to keep the result"
            print(f"compiling, for up to half a minute; {later}", flush=True)

    def on_end(self, compilation: Any) -> None: ...


@contextmanager
def _own_cache() -> Iterator[bool]:
    # Numba fixes a function's cache folder at decoration, so the user's own kernels are unaffected.
    usual, folder = numba.config.CACHE_DIR, _cache_folder()
    numba.config.CACHE_DIR = str(folder or usual)
    try:
        yield folder is not None
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _cache_folder() -> Path | None:
    """A folder named after all compiled source, or None if there is nowhere to write.

    Numba notices a change only in the file that defines a kernel, not in the files of the routines
    that the kernel calls, and would go on running the old code after an upgrade.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source = path.read_bytes()
        if b"numba" in source or b"evopuffer.jit" in source:
            digest.update(source)
    for root in (_usual_root, _temporary_root):
        with suppress(OSError, RuntimeError):
            folder = root() / digest.hexdigest()[:16]
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    return None


def _usual_root() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser() / "evopuffer"


def _temporary_root() -> Path:
    """For a read-only home, as in many containers. What is cached gets run, so nobody else may write there."""
    root = Path(tempfile.gettempdir(), f"evopuffer-{os.getuid()}")
    root.mkdir(0o700, exist_ok=True)
    if (status := root.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{root} is not this user's alone")
    return root
