"""The run's clock. Loops over env steps ask it whether to stop, and the terminal asks it what the run is doing."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from evopuffer.jit import compile_seconds

PROFILE_PARTS = ("env", "inference", "learning", "evaluation", "evolution", "saving")

_excluded_seconds = 0.0


class Clock:
    """Times a run, leaving out compilation, imports, and what a program does between its calls of a Trainer."""

    def __init__(self, seconds: float = 0.0, profile: Mapping[str, float] | None = None) -> None:
        self.phase = ""
        self.steps = 0
        """The run's env steps so far, including those that this process has taken in the present phase."""
        self.profile = dict(profile or dict.fromkeys(PROFILE_PARTS, 0.0))
        """The seconds that this process has spent on each part of the run."""
        self.urgent_signal: Callable[[], int] = lambda: 0
        """This returns the number of a signal that has waited too long for the phase to end, or 0."""
        self.interruption = 0
        """The number of the signal that has cut a phase short, or 0."""
        self._deadline = math.inf
        self._origin = 0.0
        self._paused_at: float | None = seconds

    @property
    def seconds(self) -> float:
        paused_at = self._paused_at
        return _now() - self._origin if paused_at is None else paused_at

    @property
    def is_running(self) -> bool:
        return self._paused_at is None

    @contextmanager
    def running(self) -> Iterator[None]:
        """The clock advances only inside such a block. Blocks may be nested."""
        if self._paused_at is None:
            yield
            return
        self.set(self._paused_at)
        self._paused_at = None
        try:
            yield
        finally:
            self._paused_at = self.seconds

    def set(self, seconds: float) -> None:
        self._origin = _now() - seconds

    def begin(self, phase: str, steps: int, deadline: float = math.inf) -> None:
        self.phase, self.steps, self._deadline = phase, steps, deadline

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        start = self.seconds
        yield
        self.profile[part] += self.seconds - start

    def must_stop(self) -> bool:
        """Return whether the phase has passed its deadline, or a signal has waited too long for it to end."""
        if signal := self.urgent_signal():
            self.interruption = signal
            return True
        return self._deadline < math.inf and self.seconds >= self._deadline


@contextmanager
def off_the_clock() -> Iterator[None]:
    """Leave a late part of start-up, such as a slow import, out of every run's time."""
    global _excluded_seconds
    start = _now()
    yield
    _excluded_seconds += _now() - start


def _now() -> float:
    # On Windows, `monotonic` ticks only every 16 ms, which is longer than many a rollout.
    return time.perf_counter() - compile_seconds() - _excluded_seconds
