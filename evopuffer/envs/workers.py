"""The worker pool, which steps envs in worker processes that write to shared memory, and restarts failed workers."""

import contextlib
import mmap
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, NamedTuple

import cloudpickle
import numpy as np

from evopuffer import processes
from evopuffer.envs import worker_main
from evopuffer.envs.buffers import Buffers, BufferShape, Rows, close_failures
from evopuffer.envs.rules import RuleError
from evopuffer.envs.stepping import BufferGroupPlan, Command, SerialStepper, hung
from evopuffer.envs.worker_main import CLOSE_FAILED, CLOSE_SECONDS, DONE, FAILED, MESSAGE, RULE_FAILED, Channel
from evopuffer.errors import ConfigError, EnvError, warn

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_SPIN_SECONDS = 500e-6

_LIVENESS_SECONDS = 0.5

# A new worker may take this long to import its libraries, which is no part of `env.timeout`.
_START_SECONDS = 30.0


class WorkerProcess:
    def __init__(self, memory: IO[bytes], setup: bytes, spin_seconds: float) -> None:
        own_end, other_end = socket.socketpair()
        self.channel = Channel(own_end, spin_seconds)
        self.start_seconds_left = _START_SECONDS
        with other_end, processes.nameless_file() as file:
            file.write(pickle.dumps(sys.path) + setup)
            file.seek(0)
            handles = processes.handle_of(memory), processes.handle_of(file)
            arguments = os.getpid(), other_end.fileno(), *handles, spin_seconds
            environment = _ONE_THREAD | os.environ
            # The rest of the path comes later, or a file in the user's folder could pass for a library.
            import_path = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
            self._process = processes.start_module(
                worker_main.__name__, arguments, environment, import_path, handles, other_end, stdin=subprocess.DEVNULL
            )

    def has_died(self) -> bool:
        return self._process.poll() is not None

    def cause_of_death(self) -> str:
        code = self._process.wait()
        return f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"

    def end(self, deadline: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))
        processes.kill_with_descendants(self._process.pid)
        self._process.wait()
        unread = self.channel.receive_rest(0)
        self.channel.close()
        for cause in unread.split(CLOSE_FAILED)[1:]:
            close_failures.add(cause.decode(errors="replace"))


class _Request(NamedTuple):
    command: Command
    buffer_group: int
    is_dropped: bool
    """Whether a step was sent as a reset, because its episodes were lost with a failed worker."""


@dataclass(eq=False)
class _Worker:
    rows_by_group: list[Rows]
    setup: bytes
    process: WorkerProcess
    requests: deque[_Request] = field(default_factory=deque)
    waited: float = 0.0
    """The seconds of waiting for its next reply. Waits are summed, so that a suspended run does not time out."""


class WorkerPool:
    def __init__(
        self,
        shape: BufferShape,
        plans: Sequence[BufferGroupPlan],
        workers: int,
        timeout: float,
        cores: int,
        restarts: int = 0,
        local_rows: Sequence[int] = (),
    ) -> None:
        """The envs of `local_rows` are stepped in this process, while the workers step theirs."""
        self._local: SerialStepper | None = None
        self._local_commands: dict[int, Command] = {}
        self._has_local_rows = [bool(np.isin(plan.rows, local_rows).any()) for plan in plans]
        self._timeout = timeout
        self._max_restarts = restarts
        self.restarts = 0
        # The trainer needs a core too: once processes outnumber cores, spinning starves one that has work.
        self._spin_seconds = _SPIN_SECONDS if workers < cores else 0.0
        self._workers: list[_Worker] = []
        # This marks the rows whose env was lost with a failed worker and has not been reset since.
        self._lost = np.zeros(shape.rows, np.bool_)
        self._memory = processes.nameless_file()
        try:
            size = Buffers(shape).nbytes
            self._memory.truncate(size)
            self.buffers = Buffers(shape, mmap.mmap(self._memory.fileno(), size))
            if local_rows:
                local_plans = [replace(plan, rows=np.intersect1d(plan.rows, local_rows)) for plan in plans]
                self._local = SerialStepper(self.buffers, local_plans, timeout)
                plans = [replace(plan, rows=np.setdiff1d(plan.rows, local_rows)) for plan in plans]
            for index in range(workers):
                worker_plans = [replace(plan, rows=_rows_of_worker(plan, index, workers)) for plan in plans]
                setup = _pickled((shape, worker_plans))
                process = WorkerProcess(self._memory, setup, self._spin_seconds)
                self._workers.append(_Worker([plan.rows for plan in worker_plans], setup, process))
        except BaseException:
            self.close()
            raise
        self._workers_by_group = [
            [worker for worker in self._workers if len(worker.rows_by_group[buffer_group])]
            for buffer_group in range(len(plans))
        ]

    def send(self, command: Command, buffer_group: int) -> None:
        for worker in self._workers_by_group[buffer_group]:
            self._send_request(worker, command, buffer_group)
        self._local_commands[buffer_group] = command

    def wait(self, buffer_group: int) -> Rows | None:
        if self._local and self._has_local_rows[buffer_group]:
            self._local.send(self._local_commands[buffer_group], buffer_group)
        dropped = []
        for worker in self._workers_by_group[buffer_group]:
            while failure := self._await_reply(worker):
                self._restart(worker, failure)
            worker.waited = worker.process.start_seconds_left = 0.0
            if worker.requests.popleft().is_dropped:
                dropped.append(worker.rows_by_group[buffer_group])
        if not dropped:
            return None
        rows = np.concatenate(dropped)
        buffers = self.buffers
        buffers.rewards[rows] = buffers.raw_rewards[rows] = 0
        buffers.terminated[rows] = buffers.truncated[rows] = buffers.raw_ended[rows] = False
        return rows

    def ready_groups(self) -> list[int]:
        """Wait until a worker finishes or fails its oldest buffer group. Each group must have a single worker."""
        busy = [worker for worker in self._workers if worker.requests]
        with selectors.DefaultSelector() as selector:
            for worker in busy:
                selector.register(worker.process.channel.socket, selectors.EVENT_READ, worker)
            while True:
                ready = [key.data for key, _ in selector.select(_LIVENESS_SECONDS)]
                if not ready:
                    for worker in busy:
                        self._count_wait(worker)
                    ready = [worker for worker in busy if worker.process.has_died() or worker.waited > self._timeout]
                if ready:
                    return [worker.requests[0].buffer_group for worker in ready]

    def close(self) -> None:
        workers, self._workers = self._workers, []
        _stop_processes([worker.process for worker in workers])
        if self._local:
            self._local.close()
        self._memory.close()

    def _send_request(self, worker: _Worker, command: Command, buffer_group: int) -> None:
        is_dropped = False
        if self.restarts:
            rows = worker.rows_by_group[buffer_group][self.buffers.active[worker.rows_by_group[buffer_group]]]
            is_dropped = command == Command.STEP and bool(self._lost[rows].any())
            self._lost[rows] = False
            if is_dropped:
                # The seeds change, or an env that fails in one particular episode would replay it at once.
                self.buffers.seeds[rows] = (self.buffers.seeds[rows] + 1_000_003) % 2**31
        worker.requests.append(_Request(command, buffer_group, is_dropped))
        worker.process.channel.send(MESSAGE.pack(Command.RESET if is_dropped else command, buffer_group))

    def _await_reply(self, worker: _Worker) -> str | None:
        """Wait for the reply to the worker's oldest request. Return why it failed, or None if it succeeded."""
        process = worker.process
        while not process.channel.is_readable(_LIVENESS_SECONDS):
            # A process that an env forked can hold the socket open after its worker has died.
            if process.has_died():
                break
            self._count_wait(worker)
            if worker.waited > self._timeout:
                return hung(self._culprit(worker), self._timeout)
        else:
            reply = process.channel.receive(1)
            if reply == DONE:
                return None
            if reply == FAILED:
                return process.channel.receive_rest(CLOSE_SECONDS).decode(errors="replace")
            if reply == RULE_FAILED:
                raise RuleError(process.channel.receive_rest(CLOSE_SECONDS).decode(errors="replace"))
        cause = process.cause_of_death()
        return f"{self._culprit(worker)} ended with {cause}"

    def _count_wait(self, worker: _Worker) -> None:
        if worker.process.start_seconds_left > 0 and not self.buffers.busy[np.concatenate(worker.rows_by_group)].any():
            worker.process.start_seconds_left -= _LIVENESS_SECONDS
        else:
            worker.waited += _LIVENESS_SECONDS

    def _restart(self, failed: _Worker, failure: str) -> None:
        if self.restarts == self._max_restarts:
            spent = f"\nall {self.restarts} of env.restarts are used up" if self.restarts else ""
            raise EnvError(failure + spent)
        self.restarts += 1
        count = f"{self.restarts} of {self._max_restarts}"
        warn(f"an env failed, so its worker is replaced and its episodes are dropped ({count})", failure)
        process, failed.process = failed.process, WorkerProcess(self._memory, failed.setup, self._spin_seconds)
        _stop_processes([process])
        rows = np.concatenate(failed.rows_by_group)
        self.buffers.busy[rows] = self.buffers.in_rule[rows] = False
        self._lost[rows] = True
        failed.waited = 0.0
        requests, failed.requests = failed.requests, deque()
        for request in requests:
            self._send_request(failed, request.command, request.buffer_group)

    def _culprit(self, failed: _Worker) -> str:
        return self.buffers.running_env(np.concatenate(failed.rows_by_group)) or f"worker {self._workers.index(failed)}"


def _rows_of_worker(plan: BufferGroupPlan, index: int, workers: int) -> Rows:
    if plan.worker is not None:
        return plan.rows if plan.worker == index else plan.rows[:0]
    # Instances are assigned round-robin, so that the load stays even when only the first members are evaluated.
    return plan.rows.reshape(-1, plan.adapter.rows_per_instance)[index::workers].flatten()


def _stop_processes(workers: Sequence[WorkerProcess]) -> None:
    """A worker closes its envs and exits once no more commands can come."""
    for process in workers:
        process.channel.finish_sending()
    deadline = time.monotonic() + CLOSE_SECONDS
    for process in workers:
        process.end(deadline)


def can_be_sent(setup: object) -> bool:
    """Return whether a worker could be given this. It cannot if an env's argument is a lock or a connection."""
    try:
        _pickled(setup)
    except ConfigError:
        return False
    return True


def _pickled(setup: object) -> bytes:
    try:
        return cloudpickle.dumps(setup)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
        raise ConfigError(f"the env cannot be sent to a worker ({error}); set env.workers to 0") from error
