"""Lets two threads train one member, one its actor and the other its critic, by swapping two numbers at each step.

They synchronize through Python's own locks, which compiled code can call on every platform without holding the GIL.

The two share only the gradient's norm and the KL, so the result is one thread's bit for bit. Splitting a minibatch
between threads would change it.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numba import types
from numpy.typing import NDArray

from evopuffer.jit import inner_loop

Locks = NDArray[np.int64]
"""[2, 2]: the lock that each side waits for in even steps, and in odd ones. A thread that works alone has no rows."""

ALONE: Locks = np.zeros((0, 2), np.int64)

# Waking a thread takes about as long as a small gradient step, so a thread tries this often before it sleeps.
_SPINS = 20_000

_acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
_release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))
_allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_take = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))


@contextmanager
def new_locks() -> Iterator[Locks]:
    """The block must not end while a thread still uses them."""
    locks = [_allocate() for _ in range(4)]
    for lock in locks:
        _take(lock, 0)
    yield np.array(locks).reshape(2, 2)
    for lock in locks:
        _free(lock)


@inner_loop
def barrier(locks: Locks, side: int, step: int) -> None:
    """Return once the other side has reached this step too. It may then be one step ahead, hence two sets of locks."""
    _release(locks[1 - side, step % 2])
    tries = 0
    while not _acquire(locks[side, step % 2], np.intc(tries >= _SPINS)):
        tries += 1
