"""CPU quotas and memory limits, read from cgroup trees that the tests write."""

import os

import pytest

from evopuffer import machine
from evopuffer.run.cluster import Cluster

MEGABYTE = 2**20


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Put this process on 64 cores and into cgroups. A mount is a root, a folder, a type and options."""

    def container(membership, mounts, files):
        lines = [
            f"30 20 0:30 {root} {tmp_path / folder} rw shared:4 - {kind} {kind} {options}\n"
            for root, folder, kind, options in [("/", "disk", "ext4", "rw"), *mounts]
        ]
        for name, text in (files | {"cgroup": membership, "mountinfo": "".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return container


@pytest.mark.parametrize(("quota", "cores"), [("200000", 2), ("250000", 3), ("10000", 1), ("max", 8)])
def test_in_version_2_the_tightest_limit_above_the_process_binds(container, quota, cores):
    files = {
        "v2/pod/cpu.max": f"{quota} 100000",
        "v2/pod/memory.max": 300 * MEGABYTE,
        "v2/pod/job/cpu.max": "400000 50000",
        "v2/pod/job/memory.max": "max",
        "v2/other/cpu.max": "1000 100000",
        "v2/other/memory.max": MEGABYTE,
    }
    container("0::/pod/job", [("/", "v2", "cgroup2", "rw")], files)
    assert (Cluster().cores, machine.usable_memory()) == (cores, 300 * MEGABYTE)


def test_in_version_1_a_container_mounts_only_its_own_part_of_each_tree(container):
    files = {
        "cpu/cpu.cfs_quota_us": 200_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "cpu/job/cpu.cfs_quota_us": -1,
        "cpu/job/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/step/memory.limit_in_bytes": 200 * MEGABYTE,
    }
    mounts = [("/docker/a", "cpu", "cgroup", "rw,cpu,cpuacct"), ("/docker/a", "memory", "cgroup", "rw,memory")]
    container("4:memory:/docker/a/step\n3:cpu,cpuacct:/docker/a/job\n2:cpuset:/\n0::/", mounts, files)
    assert (Cluster().cores, machine.usable_memory()) == (2, 200 * MEGABYTE)


def test_without_cgroups_the_whole_machine_is_usable(container):
    assert (Cluster().cores, machine.usable_memory()) == (64, os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))


def test_processes_divide_only_the_quotas_that_they_have_in_common(container):
    files = {"v2/cpu.max": "900000 100000", "v2/a/cpu.max": "800000 100000", "v2/b/cpu.max": "200000 100000"}
    everyone = []
    for job in "aab":
        container(f"0::/{job}", [("/", "v2", "cgroup2", "rw")], files)
        everyone.append(machine.cpu_quotas())
    assert [min(machine.shares_of_quotas(quotas, everyone)) for quotas in everyone] == [3, 3, 2]
