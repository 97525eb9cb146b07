"""Ends this process soon after another has failed, whatever this one is doing at the time."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
from torch import distributed

from evopuffer.errors import EvopufferError

_RUNNING, _DONE, _FAILED = range(3)
_BEAT_SECONDS = 0.25
# A dead process closes its connections at once. This is for a machine that vanishes or freezes.
_SILENCE = timedelta(seconds=15)
# How long the trainer gets to notice by itself and clean up.
_GRACE_SECONDS = 4


class Heartbeat:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._state = _RUNNING
        self._failure: str | None = None
        self._stopped = threading.Event()
        self._group = distributed.new_group(backend="gloo", timeout=_SILENCE)
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._thread = threading.Thread(target=self._watch, name="evopuffer-heartbeat", daemon=True)
        self._thread.start()

    @contextmanager
    def explaining(self, rank: int) -> Iterator[None]:
        """Around talk with another process: says who failed, in place of the transport's own error."""
        if self._failure:
            raise EvopufferError(self._failure)
        try:
            yield
        except RuntimeError as error:
            raise EvopufferError(self._failure or f"lost contact with process {rank}") from error

    def stop(self, failed: bool) -> None:
        """Returns once every process has stopped, or any has failed."""
        self._state = _FAILED if failed else _DONE
        self._stopped.set()
        self._thread.join()
        distributed.destroy_process_group(self._group)
        if self._failure and not failed:
            raise EvopufferError(self._failure)

    def _watch(self) -> None:
        self._failure = self._beat()
        if self._failure and not self._stopped.wait(_GRACE_SECONDS):
            print(f"error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _beat(self) -> str | None:
        """Returns when the run is over, with what went wrong."""
        while True:
            states = torch.zeros(self._size, dtype=torch.int64)
            states[self._rank] = self._state
            try:
                distributed.all_reduce(states, group=self._group)
            except RuntimeError:
                return "another process has died or stopped answering"
            if _FAILED in states:
                return f"process {states.tolist().index(_FAILED)} has failed"
            if _RUNNING not in states:
                return None
            if self._launcher is not None and os.getppid() != self._launcher:
                # Killed outright, a launcher leaves its processes behind. They save and stop as if told to.
                self._launcher = None
                os.kill(os.getpid(), signal.SIGTERM)
            self._stopped.wait(_BEAT_SECONDS)
