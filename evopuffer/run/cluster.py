"""The processes of a run, and which members each of them holds."""

import json
import os
from collections.abc import Sequence
from typing import Any

from evopuffer.config.evolution import even_parts
from evopuffer.machine import usable_cores

MAIN = 0


class Cluster:
    """The processes of a run. This base class is a single process; run/torch_distributed.py has several."""

    rank = MAIN
    size = 1
    local_world_size = 1
    """How many processes run on this machine, including this one."""
    gpu: str | None = None
    """The device that the launcher gave this process."""
    gpus = 0
    """How many different GPUs it gave to the processes on this machine."""

    def __init__(self) -> None:
        self.cores = len(usable_cores())
        """How many of the machine's cores this process may use."""

    @property
    def is_main(self) -> bool:
        return self.rank == MAIN

    @property
    def others(self) -> range:
        """The ranks that the main process talks to."""
        return range(1, self.size)

    def send(self, rank: int, message: bytes) -> None:
        raise ValueError(f"there is no process {rank}")

    def receive(self, rank: int) -> bytes:
        raise ValueError(f"there is no process {rank}")

    def exchange(self, value: Any) -> list[Any]:
        """Return every process's value, by rank (an all-gather). Values travel as JSON, which keeps floats exact."""
        if not self.is_main:
            self.send(MAIN, json.dumps(value).encode())
            return json.loads(self.receive(MAIN))
        message = json.dumps([value, *(json.loads(self.receive(rank)) for rank in self.others)]).encode()
        for rank in self.others:
            self.send(rank, message)
        return json.loads(message)

    def divide(self, islands: Sequence[range]) -> None:
        self._positions = divided(islands, self.size)

    def positions(self, rank: int) -> range:
        """Return the positions of a rank's members, which never change. The main rank always has some."""
        return self._positions[rank]


def divided(islands: Sequence[range], processes: int) -> list[range]:
    """Give each process whole islands if there are enough of them, and otherwise an equal part of the members."""
    if len(islands) < processes:
        return even_parts(islands[-1].stop, processes)
    return [range(islands[part[0]].start, islands[part[-1]].stop) for part in even_parts(len(islands), processes)]


def is_main_process() -> bool:
    return is_alone() or int(os.environ.get("RANK") or MAIN) == MAIN


def is_alone() -> bool:
    return int(os.environ.get("WORLD_SIZE") or 1) == 1
