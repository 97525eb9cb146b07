"""Outside control of a run: signals, the checkpoint schedule, and a program's callbacks.

Clocks, signals and callbacks differ between processes, so the processes agree on each decision here.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from evopuffer.config.sections import TrainConfig
from evopuffer.errors import Stopped
from evopuffer.networks.member import Member
from evopuffer.pbt.fitness import Fitness
from evopuffer.processes import signal_main_thread
from evopuffer.run.cluster import MAIN, Cluster

# Schedulers and launchers kill after 30 seconds; a run that has not saved by this time stops without saving.
_SAVE_TIMEOUT_SECONDS = 20
# A second signal this soon is a duplicate: a scheduler's may also be forwarded by the launcher.
_DUPLICATE_SECONDS = 1
# A rollout or an evaluation gets this long after a signal to end by itself, and is then cut short.
_GRACE_SECONDS = 2
# Synchronizing makes each process wait for the slowest, so within a generation they do it only this often.
_SYNC_SECONDS = 1.0


class StopRequest:
    """Records a first SIGINT or SIGTERM, so that the run can save before it stops. A second stops it at once."""

    def __init__(self) -> None:
        self.signal = 0
        """The number of the signal that has been received, or 0."""
        self._received_at = 0.0
        self._deadline: threading.Timer | None = None

    def urgent_signal(self) -> int:
        """Return the signal once the phase under way has had its time to end by itself, and otherwise 0."""
        return self.signal if self.signal and time.monotonic() - self._received_at > _GRACE_SECONDS else 0

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        if self.signal:
            if time.monotonic() - self._received_at > _DUPLICATE_SECONDS:
                raise Stopped(self.signal)
            return
        self.signal, self._received_at = number, time.monotonic()
        self._deadline = threading.Timer(_SAVE_TIMEOUT_SECONDS, signal_main_thread, [number])
        self._deadline.daemon = True
        self._deadline.start()

    def withdraw(self) -> None:
        if self._deadline:
            self._deadline.cancel()


# A program may have several runs open, and close them in any order.
_requests: list[StopRequest] = []
_previous_handlers: dict[signal.Signals, Any] = {}


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Catch SIGINT and SIGTERM. Only Python's main thread gets signals, so in any other the request never comes."""
    request = StopRequest()
    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    for number in () if _requests else (signal.SIGINT, signal.SIGTERM):
        _previous_handlers[number] = signal.signal(number, _notify_requests)
    _requests.append(request)
    try:
        yield request
    finally:
        request.withdraw()
        _requests.remove(request)
        for number, handler in () if _requests else _previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@dataclass(frozen=True)
class Decision:
    """Whether all processes are to save now, and the signal for which they are to stop, or 0."""

    save: bool = False
    signal: int = 0
    seconds: float | None = None
    """The main process's clock, if the processes have just synchronized."""
    step_seconds: float | None = None
    """The seconds that an env step has taken on the main process, if the processes have just synchronized."""


class CheckpointSchedule:
    def __init__(self, config: TrainConfig, cluster: Cluster, request: StopRequest) -> None:
        self._config = config
        self._cluster = cluster
        self._request = request
        self._saved_at = self._synchronized_at = time.monotonic()
        self._rollouts = 0
        self._rollouts_per_sync = 1

    def after_rollout(self, seconds: float, step_seconds: float | None) -> Decision:
        self._rollouts += 1
        return self._synchronize(seconds, step_seconds) if self._rollouts >= self._rollouts_per_sync else Decision()

    def after_generation(self, number: int) -> Decision:
        decision = self._synchronize(None, None)
        return Decision(decision.save or number % self._config.checkpoint_every == 0, decision.signal)

    def note_saved(self) -> None:
        self._saved_at = time.monotonic()

    def _synchronize(self, seconds: float | None, step_seconds: float | None) -> Decision:
        now = time.monotonic()
        rollouts_per_sync = int(_SYNC_SECONDS * self._rollouts / max(now - self._synchronized_at, 1e-6))
        report = [self._request.signal, now - self._saved_at, rollouts_per_sync, seconds, step_seconds]
        reports = self._cluster.exchange(report)
        # The main process always has members, so its pace is the run's.
        _, unsaved_seconds, rollouts_per_sync, seconds, step_seconds = reports[MAIN]
        self._rollouts_per_sync = rollouts_per_sync if self._cluster.size > 1 else 1
        self._rollouts = 0
        self._synchronized_at = now
        signal = max(report[0] for report in reports)
        save = bool(signal) or unsaved_seconds >= self._config.checkpoint_seconds
        return Decision(save, signal, seconds, step_seconds)


class CallbackControl:
    """Passes the requests of callbacks, or of a Trainer's caller, from the main process to the others."""

    def __init__(self, cluster: Cluster, is_watched: bool) -> None:
        self._cluster = cluster
        self.is_watched: bool = cluster.exchange(is_watched)[MAIN]
        """Whether user code may intervene. Only then do the processes wait for each other after every rollout."""
        self.wants_stop = False
        self.fitness_of: Callable[[Member, Fitness], Fitness | None] = lambda member, measured: None
        """This returns the callbacks' fitness for a member, or None to keep the measured one."""

    def agree_to_stop(self) -> bool:
        return self.is_watched and self._cluster.exchange(self.wants_stop)[MAIN]

    def supplied_fitness(self, members: Sequence[Member], measured: Mapping[int, Fitness]) -> dict[int, Fitness]:
        given = {one.number: self.fitness_of(one, measured[one.number]) for one in members if not one.diverged}
        return {number: fitness for number, fitness in given.items() if fitness}


def _notify_requests(number: int, frame: FrameType | None) -> None:
    for request in _requests:
        request.on_signal(number, frame)
