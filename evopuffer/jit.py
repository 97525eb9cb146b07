"""Numba decorators with the project's options and a cache that notices stale and damaged files."""

import hashlib
import os
import pickle
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from numba.core import caching, ccallback, event, serialize

Function = TypeVar("Function", bound=Callable[..., Any])

# The "numpy" error model makes a division by zero give inf and not raise, which also lets loops vectorize.
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_CACHE_EXPIRY_SECONDS = 30 * 24 * 3600
_kernels: list[Any] = []

int64: Any = np.int64
"""Wrap a constant argument in this. Numba would otherwise compile the function once more, for that one value."""


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = numba.njit(**_OPTIONS)(function)
    dispatcher._cache = _cache_for(function)
    _kernels.append(dispatcher)
    return dispatcher


def routine(function: Function) -> Function:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""
    return numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def inner_loop(function: Function) -> Function:
    """Compile a routine that allocates nothing. It then counts no references, each of which is an atomic operation."""
    return numba.njit(no_cpython_wrapper=True, _nrt=False, **_OPTIONS)(function)


def c_function(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a function now, to be called through its `address`."""
    # These are the steps of `numba.cfunc`, which offers no way to choose the cache.
    compiled: Any = ccallback.CFunc(function, (signature.args, signature.return_type), {}, {"error_model": "numpy"})
    compiled._cache = _cache_for(function)
    compiled.compile()
    return compiled


def compile_seconds() -> float:
    """Return the wall time so far during which some thread of this process was compiling or loading a kernel."""
    return _compile_clock.seconds()


@contextmanager
def announcing_compilation() -> Iterator[None]:
    """Print a notice when the first kernel that is not in the cache starts to compile."""
    with event.install_listener("numba:compile", _Announcer()):
        yield


class _CompileClock(event.Listener):  # type: ignore[misc]
    """Runs while any thread holds Numba's compiler lock or waits for it. Nested and overlapping holds count once."""

    def __init__(self) -> None:
        # The lock is reentrant so that a signal handler may read the clock.
        self._lock = threading.RLock()
        self._holders = 0
        self._started = 0.0
        self._total = 0.0

    def on_start(self, _: Any) -> None:
        with self._lock:
            if not self._holders:
                self._started = time.perf_counter()
            self._holders += 1

    def on_end(self, _: Any) -> None:
        with self._lock:
            # A hold that began before this module was imported has had no start.
            if self._holders:
                self._holders -= 1
                if not self._holders:
                    self._total += time.perf_counter() - self._started

    def seconds(self) -> float:
        with self._lock:
            return self._total + (time.perf_counter() - self._started if self._holders else 0.0)


_compile_clock = _CompileClock()
event.register("numba:compiler_lock", _compile_clock)


class _Announcer(event.Listener):  # type: ignore[misc]
    _has_announced = False

    def on_start(self, compilation: Any) -> None:
        if not self._has_announced and compilation.data["dispatcher"] in _kernels:
            self._has_announced = True
            later = "later runs start at once" if _cache_folder() else "set NUMBA_CACHE_DIR to keep the result"
            print(f"compiling, for up to half a minute; {later}", flush=True)

    def on_end(self, compilation: Any) -> None: ...


def _cache_for(function: Callable[..., Any]) -> Any:
    folder = _cache_folder()
    # Numba can cache only what it can find on disk, which a function typed at a prompt is not.
    if folder is None or not Path(function.__code__.co_filename).is_file():
        return caching.NullCache()
    # Numba fixes a cache's folder as it builds the cache, so the user's own kernels are unaffected.
    previous_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(folder)
    try:
        function_cache = caching.FunctionCache(function)
    finally:
        numba.config.CACHE_DIR = previous_folder
    prefix = Path(function_cache.cache_path, function_cache._impl.filename_base)
    # Compiled code names its module, and one file may be imported under several names.
    stamp = function_cache._impl.locator.get_source_stamp(), function.__module__
    if function.__module__.startswith("evopuffer."):
        # All installations of the same source share their kernels, so neither the file's path nor its date counts.
        prefix = folder / f"{function.__module__}.{function_cache._impl.filename_base}"
        stamp = hashlib.sha256(Path(function.__code__.co_filename).read_bytes()).hexdigest(), function.__module__
    function_cache._cache_file = _CheckedFiles(prefix, stamp)
    return function_cache


class _CheckedFiles:
    """Stores each compiled signature of one function in a file that begins with its checksum.

    It replaces Numba's index and data files, which Numba trusts: it would run damaged machine code.
    """

    def __init__(self, prefix: Path, source_stamp: Any) -> None:
        self._prefix = prefix
        self._version = (numba.__version__, source_stamp)

    def load(self, key: Any) -> Any:
        """Return the compiled code if its file is intact and up to date. None makes Numba compile it again."""
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        payload = content[hashlib.sha256().digest_size :]
        if not content.startswith(self._checksum(payload)):
            return None
        stored_key, compiled = pickle.loads(payload)
        return compiled if stored_key == key else None

    def save(self, key: Any, compiled: Any) -> None:
        payload = serialize.dumps((key, compiled))
        # A full disk or a write that races another process costs only a compilation in the next run.
        with suppress(OSError):
            self._path(key).write_bytes(self._checksum(payload) + payload)

    def _checksum(self, payload: bytes) -> bytes:
        """The checksum covers the versions too, so that nothing written by another Numba is unpickled."""
        return hashlib.sha256(repr(self._version).encode() + payload).digest()

    def _path(self, key: Any) -> Path:
        return Path(f"{self._prefix}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")


@cache
def _cache_folder() -> Path | None:
    """Return a folder named after a hash of the package's source, or None if there is nowhere to write.

    Numba notices a change only in the file that defines a kernel, not in the files of the routines
    and constants that the kernel uses, and would go on running the old code after an upgrade.
    """
    digest = hashlib.sha256()
    package = Path(__file__).parent
    # A wheel's `data` holds the bundled envs, which are cached like a user's.
    for path in sorted(set(package.rglob("*.py")) - set(package.glob("data/**/*.py"))):
        digest.update(path.read_bytes())
    for root in (_default_root, _temporary_root):
        with suppress(OSError, RuntimeError):
            folder = root() / digest.hexdigest()[:16]
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            _delete_unused_caches(folder)
            return folder
    return None


def _delete_unused_caches(current: Path) -> None:
    current.touch()
    for folder in current.parent.glob("[0-9a-f]" * len(current.name)):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _CACHE_EXPIRY_SECONDS:
                shutil.rmtree(folder)


def _default_root() -> Path:
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser() / "evopuffer"


def _temporary_root() -> Path:
    """Return a fallback for a read-only home, as in containers. Cached code gets run, so only its user may write."""
    if sys.platform == "win32":
        # There, each user has a temporary folder of their own.
        return Path(tempfile.gettempdir(), "evopuffer")
    root = Path(tempfile.gettempdir(), f"evopuffer-{os.getuid()}")
    root.mkdir(0o700, exist_ok=True)
    if (status := root.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{root} is not this user's alone")
    return root
