"""A container's limits size the compile pool, and running into them is no config's fault."""

import os

import pytest

from tuner.benchmark import host_faults, host_limits
from tuner.benchmark.compile_pool import max_workers
from tuner.errors import HostFault

GIB = 2**30
V1_GROUPS = "4:memory:/docker/ab12\n2:cpu,cpuacct:/docker/ab12\n1:name=systemd:/docker/ab12\n0::/\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Returns a function that describes a host of 96 cores and 1 TiB, with the given files under /sys/fs/cgroup."""
    monkeypatch.setattr(host_limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(host_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(96)))

    def describe(groups, files, free_gib=900):
        meminfo = f"MemTotal:       {2**30} kB\nMemFree:   1024 kB\nMemAvailable:   {free_gib * 2**20} kB\n"
        for name, text in (files | {"proc/self/cgroup": groups, "proc/meminfo": meminfo}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return describe


@pytest.mark.parametrize(
    ("groups", "files", "workers"),
    [
        ("", {}, 32),
        ("0::/\n", {"cpu.max": "max 100000\n", "memory.max": "max\n"}, 32),
        ("0::/\n", {"cpu.max": "350000 100000\n"}, 3),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/slurm/job/step\n", {"slurm/job/memory.max": 6 * GIB, "slurm/job/step/memory.max": "max\n"}, 6),
        (V1_GROUPS, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 32),
        (V1_GROUPS, {"cpu/cpu.cfs_quota_us": 800000, "cpu/cpu.cfs_period_us": 100000}, 7),
        (V1_GROUPS, {"memory/memory.limit_in_bytes": 9223372036854771712}, 32),
        (V1_GROUPS, {"memory/docker/ab12/memory.limit_in_bytes": 5 * GIB}, 5),
    ],
)
def test_the_compile_pool_fits_the_limits(host, groups, files, workers):
    host(groups, files)
    assert max_workers(reserved_cores=1) == workers


@pytest.mark.parametrize(
    ("groups", "limit", "stat"),
    [
        ("0::/\n", "memory.max", "anon {}\nfile {}\nshmem {}\n"),
        (V1_GROUPS, "memory/memory.limit_in_bytes", "total_rss {}\ntotal_cache {}\ntotal_shmem {}\n"),
    ],
    ids=["v2", "v1"],
)
def test_a_full_container_is_the_hosts_fault_unless_caches_fill_it(host, groups, limit, stat):
    stat_file = limit.rpartition(".")[0] + ".stat"
    host(groups, {limit: 16 * GIB, stat_file: stat.format(2 * GIB, 14 * GIB, GIB)})
    host_faults.check_host_memory()
    host(groups, {limit: 16 * GIB, stat_file: stat.format(9 * GIB, 7 * GIB, 6 * GIB)})
    with pytest.raises(HostFault, match=r"this container or job has only 1\.0 GiB of memory free"):
        host_faults.check_host_memory()


def test_a_full_host_is_at_fault_whatever_the_limits(host):
    host("0::/\n", {"memory.max": 16 * GIB}, free_gib=2)
    with pytest.raises(HostFault, match=r"the host has only 2\.0 GiB of memory free"):
        host_faults.check_host_memory()
