"""Numba decorators with the project's options and a cache that cannot go stale."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# "numpy" makes a division by zero give inf in place of an exception, which also lets loops vectorize.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    with _own_cache():
        return numba.njit(cache=True, **_OPTIONS)(function)


def routine(function: Function) -> Function:
    """Compile a function that only compiled code calls. It is cached as part of its callers."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def c_function(signature: Any, function: Callable[..., Any]) -> Any:
    """Compile a function now, to be called through its `address`."""
    # Numba can cache only what it can find on disk, which a function typed at a prompt is not.
    on_disk = Path(function.__code__.co_filename).is_file()
    with _own_cache():
        return numba.cfunc(signature, cache=on_disk, error_model="numpy")(function)


@contextmanager
def _own_cache() -> Iterator[None]:
    # Numba fixes a function's cache folder at decoration, so the user's own kernels are unaffected.
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_cache_folder())
    try:
        yield
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _cache_folder() -> Path:
    """A folder named after all compiled source.

    Numba notices a change only in the file that defines a kernel, not in the files of the routines
    that the kernel calls, and would go on running the old code after an upgrade.
    """
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        source = path.read_bytes()
        if b"numba" in source or b"evopuffer.jit" in source:
            digest.update(source)
    root = os.environ.get("NUMBA_CACHE_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(root).expanduser() / "evopuffer" / digest.hexdigest()[:16]
