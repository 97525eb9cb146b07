"""Connects the processes that `accelerate launch` or `torchrun` has started, and ends them all if one fails."""

import atexit
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import numpy as np
import torch
from accelerate.utils import parse_flag_from_env
from torch import distributed

from evopuffer import processes
from evopuffer.errors import EvopufferError
from evopuffer.machine import allotted_cores, allowed_cores, cpu_quotas, shares_of_quotas
from evopuffer.run.cluster import Cluster

# A process may wait for a slower one for any length of time. It is the heartbeat that notices a dead one.
_MESSAGE_TIMEOUT = timedelta(days=365)
_RUNNING, _DONE, _FAILED = range(3)
_BEAT_SECONDS = 0.25
# A dead process closes its connections at once. This timeout is for a machine that vanishes or freezes.
_HEARTBEAT_TIMEOUT = timedelta(seconds=15)
# After another process has failed, the trainer gets this long to notice and clean up before this one is ended.
_GRACE_SECONDS = 4


class LaunchedCluster(Cluster):
    def __init__(self) -> None:
        if not distributed.is_initialized():
            # Members are host data whatever device trains them, so they always travel by gloo.
            distributed.init_process_group("gloo")
            atexit.register(_destroy_default_group)
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._group = distributed.new_group(backend="gloo", timeout=_MESSAGE_TIMEOUT)
        self._heartbeat = Heartbeat(self.rank, self.size)

        host, cores, quotas = socket.gethostname(), allowed_cores(), cpu_quotas()
        local_rank = self.exchange(host)[: self.rank].count(host)
        if torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU"):
            self.gpu = f"cuda:{local_rank % torch.cuda.device_count()}"
            torch.cuda.set_device(self.gpu)
        # A scheduler may show each process only its own GPU, as cuda:0, so GPUs are told apart by their ids.
        gpu = self.gpu and str(torch.cuda.get_device_properties(self.gpu).uuid)
        processes = self.exchange({"host": host, "cores": sorted(cores), "quotas": quotas, "gpu": gpu})
        on_this_host = [process for process in processes if process["host"] == host]
        by_cores = allotted_cores(cores, [set(process["cores"]) for process in on_this_host])
        self.cores = min([by_cores, *shares_of_quotas(quotas, [process["quotas"] for process in on_this_host])])
        self.local_world_size = len(on_this_host)
        self.gpus = len({process["gpu"] for process in on_this_host if process["gpu"]})

    def send(self, rank: int, message: bytes) -> None:
        with self._heartbeat.explaining_failures(rank):
            distributed.send(torch.tensor([len(message)]), rank, self._group)
            distributed.send(torch.from_numpy(np.frombuffer(message, np.uint8).copy()), rank, self._group)

    def receive(self, rank: int) -> bytes:
        with self._heartbeat.explaining_failures(rank):
            length = torch.zeros(1, dtype=torch.int64)
            distributed.recv(length, rank, self._group)
            message = torch.empty(int(length), dtype=torch.uint8)
            distributed.recv(message, rank, self._group)
        return message.numpy().tobytes()

    def leave(self, failed: bool) -> None:
        self._heartbeat.stop(failed)
        # Closing its connections also wakes a process that is waiting for this one.
        distributed.destroy_process_group(self._group)
        del self._group


class Heartbeat:
    """A thread that ends this process soon after another has failed, whatever this one is doing at the time."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._state = _RUNNING
        self._failure: str | None = None
        self._stopped = threading.Event()
        self._group = distributed.new_group(backend="gloo", timeout=_HEARTBEAT_TIMEOUT)
        self._is_launcher_alive = processes.liveness_of(os.getppid()) if "TORCHELASTIC_RUN_ID" in os.environ else None
        self._thread = threading.Thread(target=self._watch, name="evopuffer-heartbeat", daemon=True)
        self._thread.start()

    @contextmanager
    def explaining_failures(self, rank: int) -> Iterator[None]:
        """Replace the transport's error, in a send or a receive, with one that says which process failed."""
        if self._failure:
            raise EvopufferError(self._failure)
        try:
            yield
        except RuntimeError as error:
            raise EvopufferError(self._failure or f"lost contact with process {rank}") from error

    def stop(self, failed: bool) -> None:
        """Block until every process has stopped, or any has failed."""
        self._state = _FAILED if failed else _DONE
        self._stopped.set()
        self._thread.join()
        distributed.destroy_process_group(self._group)
        if self._failure and not failed:
            raise EvopufferError(self._failure)

    def _watch(self) -> None:
        self._failure = self._beat()
        if self._failure and not self._stopped.wait(_GRACE_SECONDS):
            print(f"error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _beat(self) -> str | None:
        """Exchange states until the run is over. Return what went wrong, or None."""
        while True:
            states = torch.zeros(self._size, dtype=torch.int64)
            states[self._rank] = self._state
            try:
                distributed.all_reduce(states, group=self._group)
            except RuntimeError:
                return "another process has died or stopped answering"
            if _FAILED in states:
                return f"process {states.tolist().index(_FAILED)} has failed"
            if _RUNNING not in states:
                return None
            if self._is_launcher_alive and not self._is_launcher_alive():
                # A launcher that is killed leaves its processes running, so they save and stop as if signalled.
                self._is_launcher_alive = None
                processes.signal_main_thread(signal.SIGTERM)
            self._stopped.wait(_BEAT_SECONDS)


def _destroy_default_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
