"""Runs networks/evolvable.py in a process of its own, which starts with the run.

Importing PyTorch and AgileRL takes seconds, and the fused engine needs neither. In this process, even on a thread, the
import would hold the GIL and stall training.
"""

import gc
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from evopuffer.clock import off_the_clock
from evopuffer.networks.spec import Layer
from evopuffer.processes import start_module

_processes: list[subprocess.Popen[bytes]] = []


@contextmanager
def started_ahead() -> Iterator[None]:
    """Start the process for the calls within the block. If this one is killed, it ends as its input closes."""
    pipe = subprocess.PIPE
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with start_module(
        __name__, (), environment, sys.path, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
    ) as process:
        _processes.append(process)
        try:
            yield
        finally:
            _processes.remove(process)
            process.kill()
            assert process.stdin
            with suppress(OSError):
                process.stdin.close()


def call_evolvable(function: str, *arguments: Any) -> list[Layer]:
    """Call a function of networks/evolvable.py. If the other process fails, it is called here, where errors show."""
    with off_the_clock():
        for process in _processes[-1:]:
            assert process.stdin
            assert process.stdout
            with suppress(EOFError, OSError, pickle.UnpicklingError):
                pickle.dump((function, arguments), process.stdin)
                process.stdin.flush()
                return pickle.load(process.stdout)
            # A reply that is still on its way must never be taken for that of a later call.
            process.kill()
            process.wait()
        from evopuffer.networks import evolvable
    return getattr(evolvable, function)(*arguments)


def _serve() -> None:
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    # Collecting garbage would be a third of the import.
    gc.disable()
    from evopuffer.networks import evolvable

    gc.freeze()
    gc.enable()
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(evolvable, function)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
