"""The vectorizer's contract, and its in-process form."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

from evopuffer.errors import EnvError
from evopuffer.sources.batch import Buffers, EnvSource, Rows
from evopuffer.watchdog import Overdue, Watchdog


class Command(IntEnum):
    RESET = 0
    STEP = 1


@dataclass(frozen=True)
class LanePlan:
    """Rows that step together. While one lane steps, the trainer acts for another."""

    source: EnvSource
    rows: Rows
    worker: int | None = None
    """The one worker that runs all of it. Otherwise it is shared among them."""


class Stepper(Protocol):
    buffers: Buffers
    restarts: int
    """How many workers have been replaced."""

    def send(self, command: Command, lane: int) -> None:
        """Start a lane. Its rows of the buffers belong to the envs until `wait` has returned for it."""

    def wait(self, lane: int) -> Rows | None:
        """Lanes that share a worker must be waited for in the order in which they were sent.

        Returns the rows, if any, whose step was lost with a worker. They are on new episodes.
        """

    def close(self) -> None: ...


class SerialStepper:
    restarts = 0

    def __init__(self, buffers: Buffers, lanes: Sequence[LanePlan], timeout: float) -> None:
        self.buffers = buffers
        self._lanes = lanes
        self.batches = [lane.source.open_batch(buffers, lane.rows) for lane in lanes]
        self._watchdog = Watchdog(timeout)

    def send(self, command: Command, lane: int) -> None:
        try:
            with self._watchdog:
                if command == Command.STEP:
                    self.batches[lane].step()
                else:
                    self.batches[lane].reset()
        except Overdue:
            raise EnvError(hung(self.buffers.culprit(self._lanes[lane].rows), self._watchdog.seconds)) from None

    def wait(self, lane: int) -> None:
        """`send` has already done the work."""

    def close(self) -> None:
        self._watchdog.close()
        for batch in self.batches:
            batch.close()


def hung(culprit: str | None, seconds: float) -> str:
    return f"{culprit or 'an env'} hung for {seconds:g} s (env.timeout)"
