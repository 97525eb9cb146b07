"""A time limit for env code that runs in the trainer's own process."""

import math
import signal
import threading
import time
from types import FrameType


class Overdue(BaseException):
    """Not an Exception, so that the env that it interrupts does not catch it."""


class Watchdog:
    """Raises Overdue in a `with` block that takes too long.

    A signal interrupts Python code, sleeps and waits on sockets, but not a loop in compiled code. Only the main
    thread can take one, so in any other, or where SIGALRM is the user's, this does nothing.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._deadline = math.inf
        self._closed = threading.Event()
        is_main = threading.current_thread() is threading.main_thread()
        is_free = hasattr(signal, "SIGALRM") and signal.getsignal(signal.SIGALRM) == signal.SIG_DFL
        self._armed = is_main and is_free and math.isfinite(seconds)
        if self._armed:
            signal.signal(signal.SIGALRM, self._interrupt)
            self._thread = threading.Thread(target=self._watch, name="evopuffer-watchdog", daemon=True)
            self._thread.start()

    def __enter__(self) -> None:
        self._deadline = time.monotonic() + self.seconds

    def __exit__(self, *exception: object) -> None:
        self._deadline = math.inf

    def close(self) -> None:
        if self._armed:
            self._armed = False
            self._closed.set()
            self._thread.join()
            signal.signal(signal.SIGALRM, signal.SIG_DFL)

    def _watch(self) -> None:
        while not self._closed.wait(min(self.seconds, 0.5)):
            if time.monotonic() > self._deadline:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGALRM)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() > self._deadline:
            self._deadline = math.inf
            raise Overdue
