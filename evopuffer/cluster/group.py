"""What a process knows of the others. Every message goes to or from the main process."""

import json
from typing import Any

from evopuffer.machine import usable_cores

MAIN = 0


class Cluster:
    """As it stands, a run of one process."""

    rank = MAIN
    size = 1
    neighbours = 1
    """How many processes share this machine."""
    gpu: str | None = None
    """The device that the launcher gave this process."""

    def __init__(self) -> None:
        self.cores = len(usable_cores())
        """This process's share of its machine."""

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
        """Every process's value, by rank, on every process. Values travel as JSON, which keeps floats exact."""
        if not self.is_main:
            self.send(MAIN, json.dumps(value).encode())
            return json.loads(self.receive(MAIN))
        message = json.dumps([value, *(json.loads(self.receive(rank)) for rank in self.others)]).encode()
        for rank in self.others:
            self.send(rank, message)
        return json.loads(message)

    def positions(self, rank: int, members: int) -> slice:
        """The members that a process holds. Shares differ by at most one, and the main process always has one."""
        each, extra = divmod(members, self.size)
        return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))
