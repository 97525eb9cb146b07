"""The entry point of a worker process, which steps its rows of each buffer group on command.

A worker is a fresh interpreter started with `python -m`, so the user's script is never run again and needs no main
guard. It talks to the trainer through a socket. A MESSAGE holds a command and a buffer group. The reply is DONE, or
FAILED or RULE_FAILED followed by the error's text. As it exits, a worker sends CLOSE_FAILED and a cause for each
distinct error from its envs' close().
"""

import atexit
import contextlib
import math
import mmap
import os
import pickle
import selectors
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from functools import partial
from typing import IO

from evopuffer import processes
from evopuffer.envs.buffers import Buffers, close_failures
from evopuffer.envs.rules import RuleError
from evopuffer.envs.stepping import SerialStepper
from evopuffer.errors import EnvError

MESSAGE = struct.Struct("<BH")

DONE = b"\0"
FAILED = b"\1"
CLOSE_FAILED = b"\2"
RULE_FAILED = b"\3"

CLOSE_SECONDS = 2.0

# On a busy machine, the other end may be waiting for this very core. A sleep of 0 does this on Windows only.
_yield_core = getattr(os, "sched_yield", partial(time.sleep, 0))


class Channel:
    """One end of the socket between the trainer and a worker. If the other end has gone, it reads as closed."""

    def __init__(self, connection: socket.socket, spin_seconds: float) -> None:
        self.socket, self._spin_seconds = connection, spin_seconds
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            # On Windows a socket pair is a TCP connection, which would hold back small messages.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)

    def is_readable(self, seconds: float | None) -> bool:
        """Wait that long for data. It spins before it sleeps, since waking up can take longer than a cheap env step."""
        deadline = time.perf_counter() + self._spin_seconds
        while time.perf_counter() < deadline:
            if self._selector.select(0):
                return True
            _yield_core()
        return bool(self._selector.select(seconds))

    def send(self, message: bytes) -> None:
        try:  # noqa: SIM105 (`suppress` is slow for this path)
            self.socket.sendall(message)
        except ConnectionError:
            pass

    def receive(self, size: int) -> bytes:
        try:
            return self.socket.recv(size)
        except ConnectionError:
            return b""

    def receive_rest(self, seconds: float | None) -> bytes:
        """Read until the other end has finished, or has been silent for that long."""
        rest = b""
        while self.is_readable(seconds) and (part := self.receive(1 << 16)):
            rest += part
        return rest

    def finish_sending(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._selector.close()
        self.socket.close()


def main() -> None:
    trainer_pid, connection, memory, setup = map(int, sys.argv[1:5])
    channel = Channel(processes.inherited_socket(connection), float(sys.argv[5]))
    # A scheduler signals every process of a job, and the trainer needs its envs for as long as it takes to save.
    # A handler, unlike SIG_IGN, is not inherited by the programs that envs start.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: None)
    # Under Linux's SCHED_BATCH, a waking worker never preempts the trainer, which may have more commands to send.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # This handler is registered before any env exists, so it runs after all the envs' exit handlers.
    atexit.register(_exit_with_descendants)
    threading.Thread(target=_exit_with_trainer, args=(trainer_pid,), daemon=True).start()
    close_failures.warns = False
    try:
        with processes.inherited_file(memory) as memory_file, processes.inherited_file(setup) as setup_file:
            _serve(channel, memory_file, setup_file)
    except Exception as error:
        text = str(error) if isinstance(error, EnvError) else f"a worker failed:\n{traceback.format_exc()}"
        channel.send((RULE_FAILED if isinstance(error, RuleError) else FAILED) + text.encode(errors="replace"))
    channel.finish_sending()
    # Closing a TCP connection with commands unread would discard the last replies.
    channel.receive_rest(CLOSE_SECONDS)


def _serve(channel: Channel, memory: IO[bytes], setup: IO[bytes]) -> None:
    sys.path[:] = pickle.load(setup)
    shape, plans = pickle.load(setup)
    # The trainer enforces env.timeout, so the worker has no time limit of its own.
    stepper = SerialStepper(Buffers(shape, mmap.mmap(memory.fileno(), 0)), plans, math.inf)
    with contextlib.closing(stepper):
        while channel.is_readable(None) and (message := channel.receive(MESSAGE.size)):
            stepper.send(*MESSAGE.unpack(message))
            channel.send(DONE)
    for cause in close_failures.causes:
        channel.send(CLOSE_FAILED + cause.encode(errors="replace"))


def _exit_with_trainer(trainer_pid: int) -> None:
    """Kill this worker and every process that its envs started if the trainer dies, even while an env hangs."""
    is_trainer_alive = processes.liveness_of(trainer_pid)
    while is_trainer_alive():
        time.sleep(0.25)
    time.sleep(CLOSE_SECONDS)
    _exit_with_descendants()


def _exit_with_descendants() -> None:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    processes.kill_with_descendants(os.getpid())


if __name__ == "__main__":
    main()
