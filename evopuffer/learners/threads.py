"""The threads that a process's learners share."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Threads:
    """Islands train on one pool, and wait there for their members, which train on another."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._outer, self._inner, self.paired = (ThreadPoolExecutor(count, "evopuffer") for _ in range(3))
        self._local = threading.local()
        self._unfinished: set[object] = set()

    @property
    def has_spare(self) -> bool:
        """Whether every unfinished job could have a second thread, from `paired`."""
        return 2 * max(len(self._unfinished), 1) <= self.count

    def map(self, job: Callable[[Item], Result], items: Sequence[Item], costs: Sequence[float] = ()) -> list[Result]:
        """Return the job's result for each item. The dearest start first, so that the threads finish close together."""
        if self.count == 1 or len(items) == 1:
            return list(map(job, items))
        pool = self._inner if getattr(self._local, "is_in_pool", False) else self._outer
        tokens = [object() for _ in items]
        self._unfinished.update(tokens)

        def run(index: int) -> Result:
            self._local.is_in_pool = True
            result = job(items[index])
            self._unfinished.discard(tokens[index])
            return result

        order = sorted(range(len(items)), key=lambda index: -costs[index] if costs else 0)
        futures = {index: pool.submit(run, index) for index in order}
        return [futures[index].result() for index in range(len(items))]

    def close(self) -> None:
        self._inner.shutdown(cancel_futures=True)
        self._outer.shutdown(cancel_futures=True)
        # Nothing is cancelled here, since one thread of a pair would wait for the other forever.
        self.paired.shutdown()
