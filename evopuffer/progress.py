"""Lets the slow parts of start-up say what they are doing. The caller that shows this decides where it goes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from evopuffer.clock import Clock


class Progress(NamedTuple):
    clock: Clock
    """Status lines give this clock's phase and steps."""
    write_line: Callable[[str], None]


_shown: ContextVar[Progress] = ContextVar("progress")


def current_progress() -> Progress:
    """Return the progress that is being shown. In a quiet run, what is written to it goes nowhere."""
    return _shown.get(Progress(Clock(), lambda line: None))


@contextmanager
def showing(progress: Progress) -> Iterator[None]:
    token = _shown.set(progress)
    try:
        yield
    finally:
        _shown.reset(token)
