"""Status lines that say what a run is doing during a slow phase that prints nothing else."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from evopuffer.clock import Clock
from evopuffer.progress import Progress, showing

_POLL_SECONDS = 0.5
_REPEAT_SECONDS = 10


@contextmanager
def polling(function: Callable[[], None]) -> Iterator[None]:
    """Call a function twice a second from another thread, which also works while one env step takes long."""
    stopped = threading.Event()

    def poll() -> None:
        while not stopped.wait(_POLL_SECONDS):
            function()

    thread = threading.Thread(target=poll, name="evopuffer-status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


class StatusLines:
    """Writes a line about a phase after `delay` seconds with no other output, and then one every ten seconds."""

    def __init__(self, clock: Clock, write_line: Callable[[str], None], delay: float) -> None:
        self._clock, self._write_line, self._delay = clock, write_line, delay
        self._reported_phase: str | None = None
        self.note_output()

    def note_output(self) -> None:
        self._silent_since = self._clock.seconds

    def poll(self) -> None:
        clock = self._clock
        if clock.seconds - self._silent_since >= (
            _REPEAT_SECONDS if clock.phase == self._reported_phase else self._delay
        ):
            steps = f"{clock.steps:,} steps, " if clock.steps else ""
            self._write_line(f"{clock.phase}: {steps}{clock.seconds:.0f} s")
            self._reported_phase = clock.phase
            self.note_output()


@contextmanager
def reporting(phase: str, write_line: Callable[[str], None], delay: float) -> Iterator[Clock]:
    """Report on a phase outside a run's training, with a clock of its own."""
    clock = Clock()
    clock.begin(phase, 0)
    with clock.running(), polling(StatusLines(clock, write_line, delay).poll), showing(Progress(clock, write_line)):
        yield clock
