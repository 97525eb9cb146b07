"""The CPU cores, GPUs and memory that this process may use, within the cgroup limits of its container or job."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> set[int]:
    """Return as many of the allowed cores as the tightest CPU quota can keep busy."""
    return set(sorted(allowed_cores())[: min(cpu_quotas().values(), default=None)])


def has_gpu_driver() -> bool:
    """Return whether NVIDIA's or AMD's driver is there. Asking PyTorch would take seconds."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()
    return True


def cpu_quotas() -> dict[str, int]:
    """Return each CPU quota on this process, in cores rounded up, keyed by an id that is the same in every process."""
    quotas = {}
    for folder in _cgroups("cpu"):
        microseconds = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if microseconds:
            quota, period = microseconds
            # Every container sees its own cgroup at the same path, so only the inode tells them apart.
            quotas[str(folder.stat().st_ino)] = math.ceil(quota / period)
    return quotas


def allotted_cores(own_cores: set[int], all_cores: Sequence[set[int]]) -> int:
    """Count this process's cores. Each core is split among the processes that may use it, so its own count in full."""
    allotted = math.fsum(1 / sum(core in cores for cores in all_cores) for core in own_cores)
    return max(int(allotted + 1e-9), 1)


def shares_of_quotas(own_quotas: Mapping[str, int], all_quotas: Sequence[Mapping[str, int]]) -> list[int]:
    """Return this process's cores under each of its quotas, which is split evenly among the processes under it."""
    return [max(cores // sum(cgroup in quotas for quotas in all_quotas), 1) for cgroup, cores in own_quotas.items()]


def usable_memory() -> float:
    """Return the machine's memory or this process's tightest limit, in bytes."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        limits += _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of its ancestors, for cgroups v1 and v2."""
    paths = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in filter(None, _text(_PROCESS / "mountinfo").split("\n")):
        _, _, _, root, mount_point, *_, kind, _, options = line.split(" ")
        if kind in paths and (kind == "cgroup2" or controller in options.split(",")):
            # A container often mounts only its own part of the tree.
            inside = paths[kind].relative_to(root) if paths[kind].is_relative_to(root) else Path()
            yield from (mount_point / folder for folder in (inside, *inside.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in these files, or none if the files are missing or say "max" or -1 for no limit."""
    words = [word for name in names for word in _text(folder / name).split()]
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
