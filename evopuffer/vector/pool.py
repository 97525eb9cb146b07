"""The async vectorizer: worker processes with many envs each, writing to shared memory."""

import contextlib
import mmap
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import cloudpickle
import numpy as np

from evopuffer.errors import ConfigError, EnvError
from evopuffer.sources.batch import Buffers, BufferShape, EnvSource, Rows
from evopuffer.vector import worker
from evopuffer.vector.stepper import Command

_SPIN_SECONDS = 200e-6
_LIVENESS_SECONDS = 0.5
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class WorkerPool:
    def __init__(
        self, source: EnvSource, shape: BufferShape, lanes: Sequence[Rows], workers: int, timeout: float, cores: int
    ) -> None:
        self._timeout = timeout
        # The trainer counts as a core: once processes outnumber cores, spinning starves one that has work.
        self._spin_seconds = _SPIN_SECONDS if workers < cores else 0.0
        self._workers: list[_Worker] = []
        with _nameless_file() as memory:
            self.buffers = Buffers(shape, lambda size: _share(memory, size))
            try:
                for index in range(workers):
                    # Dealt out in turn, so that the load stays even as the population narrows.
                    share = [np.ascontiguousarray(rows[index::workers]) for rows in lanes]
                    recipe = _pickled((source, shape, share, self._spin_seconds))
                    self._workers.append(_Worker(memory.fileno(), recipe, np.concatenate(share)))
            except BaseException:
                self.close()
                raise

    def send(self, command: Command, lane: int) -> None:
        message = bytes((command, lane))
        for each in self._workers:
            try:  # noqa: SIM105 (`suppress` is slow for this path)
                os.write(each.commands, message)
            except BrokenPipeError:
                pass  # `wait` finds out why it died.

    def wait(self) -> None:
        deadline = time.monotonic() + self._timeout
        for each in self._workers:
            while not worker.readable(each.poller, self._spin_seconds, _LIVENESS_SECONDS):
                # A process that an env forked can hold the pipe open after its worker has died.
                if each.process.poll() is not None:
                    raise self._died(each)
                if time.monotonic() > deadline:
                    raise EnvError(f"{self._culprit(each)} hung for {self._timeout:g} s (env.timeout)")
            reply = os.read(each.replies, 1)
            if reply == worker.FAILED:
                raise EnvError(os.read(each.replies, 1 << 16).decode(errors="replace"))
            if reply != worker.DONE:
                raise self._died(each)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for each in workers:
            os.close(each.commands)
        deadline = time.monotonic() + worker.CLOSE_SECONDS
        for each in workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                each.process.wait(max(deadline - time.monotonic(), 0))
            # The whole group, for the sake of processes that envs started and left behind.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(each.process.pid, signal.SIGKILL)
            each.process.wait()
            os.close(each.replies)

    def _died(self, dead: "_Worker") -> EnvError:
        code = dead.process.wait()
        cause = f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
        return EnvError(f"{self._culprit(dead)} ended with {cause}")

    def _culprit(self, failed: "_Worker") -> str:
        busy = failed.rows[self.buffers.busy[failed.rows]]
        return f"env {busy[0]}" if len(busy) else f"worker {self._workers.index(failed)}"


class _Worker:
    def __init__(self, memory: int, recipe: bytes, rows: Rows) -> None:
        self.rows = rows
        their_commands, self.commands = os.pipe()
        self.replies, their_replies = os.pipe()
        self.poller = select.poll()
        self.poller.register(self.replies, select.POLLIN)
        search_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        with _nameless_file() as file:
            file.write(pickle.dumps(sys.path) + recipe)
            file.seek(0)
            theirs = (their_commands, their_replies, memory, file.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__, str(os.getpid()), *map(str, theirs)],
                stdin=subprocess.DEVNULL,
                pass_fds=theirs,
                env=_ONE_THREAD | os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
                # Ctrl-C then reaches only the trainer, which closes the pool in order.
                start_new_session=True,
            )
        os.close(their_commands)
        os.close(their_replies)


def _nameless_file() -> IO[bytes]:
    """Memory with no name cannot be left behind, and is not limited by the size of /dev/shm."""
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("evopuffer"), "r+b")
    return tempfile.TemporaryFile()


def _share(file: IO[bytes], size: int) -> mmap.mmap:
    file.truncate(size)
    return mmap.mmap(file.fileno(), size)


def _pickled(recipe: object) -> bytes:
    try:
        return cloudpickle.dumps(recipe)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ConfigError(f"the env cannot be sent to a worker ({error}); set env.workers to 0") from error
