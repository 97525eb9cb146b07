"""What this process may use of its machine."""

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def share_of_cores(own: set[int], everyone: Sequence[set[int]]) -> int:
    """Each core is split among the processes that may use it, so cores that a scheduler set apart count in full."""
    share = math.fsum(1 / sum(core in cores for cores in everyone) for core in own)
    return max(int(share + 1e-9), 1)


def usable_memory() -> float:
    """In bytes: the machine's, or its container's limit if that is lower. inf where the system does not say."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
