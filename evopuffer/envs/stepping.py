"""The Stepper protocol for stepping envs, its in-process implementation, and a watchdog for envs that hang."""

import math
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from types import FrameType
from typing import Protocol

from evopuffer.envs.buffers import Buffers, EnvAdapter, Rows
from evopuffer.errors import EnvError
from evopuffer.processes import signal_main_thread

if sys.platform == "win32":
    _ALARM = signal.SIGBREAK
else:
    _ALARM = signal.SIGALRM


class Command(IntEnum):
    RESET = 0
    STEP = 1


@dataclass(frozen=True)
class BufferGroupPlan:
    """A buffer group is a set of rows that step together. While one steps, the trainer picks actions for another."""

    adapter: EnvAdapter
    rows: Rows
    worker: int | None = None
    """This worker steps the whole group. With None, the rows are split among all workers."""


class Stepper(Protocol):
    buffers: Buffers
    restarts: int
    """How many workers have been replaced."""

    def send(self, command: Command, buffer_group: int) -> None:
        """Start a command on a buffer group. Its rows belong to the envs until `wait` has returned for it."""

    def wait(self, buffer_group: int) -> Rows | None:
        """Wait for a buffer group. Groups that share a worker must be waited for in the order they were sent.

        Return the rows, if any, whose step was lost with a failed worker. They have started new episodes.
        """

    def close(self) -> None: ...


class SerialStepper:
    restarts = 0

    def __init__(self, buffers: Buffers, plans: Sequence[BufferGroupPlan], timeout: float) -> None:
        self.buffers = buffers
        self._plans = plans
        self.batches = [plan.adapter.open_batch(buffers, plan.rows) for plan in plans]
        self._watchdog = Watchdog(timeout)

    def send(self, command: Command, buffer_group: int) -> None:
        batch = self.batches[buffer_group]
        self.watch(batch.step if command == Command.STEP else batch.reset, buffer_group)

    def watch(self, call: Callable[[], None], buffer_group: int) -> None:
        try:
            with self._watchdog:
                call()
        except EnvTimeout:
            raise EnvError(
                hung(self.buffers.running_env(self._plans[buffer_group].rows), self._watchdog.seconds)
            ) from None

    def wait(self, buffer_group: int) -> None:
        """`send` has already done the work."""

    def close(self) -> None:
        self._watchdog.close()
        for batch in self.batches:
            batch.close()


def hung(env_name: str | None, seconds: float) -> str:
    return f"{env_name or 'an env'} hung for {seconds:g} s (env.timeout)"


class EnvTimeout(BaseException):
    """The watchdog raises this. It is not an Exception, so that the env that it interrupts does not catch it."""


class Watchdog:
    """Raises EnvTimeout in a `with` block that takes too long.

    A signal interrupts Python code, but not a loop in compiled code. Only the main thread can handle signals, so the
    watchdog does nothing in other threads, or if the user already handles its signal.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._interval = min(seconds / 2, 0.5)
        # Time is counted in the thread's waits, so a process that is suspended does not use up the limit.
        self._waited = 0.0
        self._deadline = math.inf
        self._closed = threading.Event()
        is_main = threading.current_thread() is threading.main_thread()
        is_free = signal.getsignal(_ALARM) == signal.SIG_DFL
        self._armed = is_main and is_free and math.isfinite(seconds)
        if self._armed:
            signal.signal(_ALARM, self._interrupt)
            self._thread = threading.Thread(target=self._watch, name="evopuffer-watchdog", daemon=True)
            self._thread.start()

    def __enter__(self) -> None:
        # The wait that is under way began before the block did.
        self._deadline = self._waited + self._interval + self.seconds

    def __exit__(self, *exception: object) -> None:
        self._deadline = math.inf

    def close(self) -> None:
        if self._armed:
            self._armed = False
            self._closed.set()
            self._thread.join()
            signal.signal(_ALARM, signal.SIG_DFL)

    def _watch(self) -> None:
        while not self._closed.wait(self._interval):
            self._waited += self._interval
            if self._waited >= self._deadline:
                signal_main_thread(_ALARM)

    def _interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        if self._waited >= self._deadline:
            self._deadline = math.inf
            raise EnvTimeout
