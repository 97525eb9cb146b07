"""The vectorizer's contract, and its in-process form."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

from evopuffer.sources.batch import Buffers, EnvSource, Rows


class Command(IntEnum):
    RESET = 0
    STEP = 1


class Stepper(Protocol):
    """Runs lanes: sets of rows that step together. While one lane steps, the trainer acts for another."""

    buffers: Buffers

    def send(self, command: Command, lane: int) -> None:
        """Start a lane. Its rows of the buffers belong to the envs until `wait` has returned for it."""

    def wait(self) -> None:
        """Return when the oldest command that has not been waited for is done."""

    def close(self) -> None: ...


class SerialStepper:
    def __init__(self, source: EnvSource, buffers: Buffers, lanes: Sequence[Rows]) -> None:
        self.buffers = buffers
        self._batches = [source.open_batch(buffers, rows) for rows in lanes]

    def send(self, command: Command, lane: int) -> None:
        if command == Command.STEP:
            self._batches[lane].step()
        else:
            self._batches[lane].reset()

    def wait(self) -> None:
        """`send` has already done the work."""

    def close(self) -> None:
        for batch in self._batches:
            batch.close()
