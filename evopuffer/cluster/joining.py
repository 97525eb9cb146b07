"""Finding out whether a launcher started this process as one of several."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from evopuffer.cluster.group import MAIN, Cluster
from evopuffer.errors import Stopped


def is_main_process() -> bool:
    return _is_alone() or int(os.environ.get("RANK") or MAIN) == MAIN


@contextmanager
def join_cluster() -> Iterator[Cluster]:
    if _is_alone():
        yield Cluster()
        return
    # Imported only now: a run of one process on the fused engine starts without torch.
    from evopuffer.cluster.launched import LaunchedCluster

    cluster, failed = LaunchedCluster(), True
    try:
        yield cluster
        failed = False
    except Stopped as stop:
        failed = not stop.agreed
        raise
    finally:
        cluster.leave(failed)


def _is_alone() -> bool:
    return int(os.environ.get("WORLD_SIZE") or 1) == 1
