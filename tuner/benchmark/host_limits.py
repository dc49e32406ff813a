"""The cores and the memory that this process may use, which a container or a Slurm job limits through cgroups."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")


class Memory(NamedTuple):
    """A limit on memory, in bytes. Caches that Linux can drop count as available."""

    total: int
    available: int


def cores() -> int:
    """Return how many cores this process may keep busy."""
    limits = [len(os.sched_getaffinity(0))]
    for folder in _cgroup_folders("cpu"):
        quota = _numbers(folder / "cpu.max") or _numbers(folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        # With no quota, only the period is a positive number.
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def memory() -> list[Memory]:
    """Return the host's memory, and then each lower limit that a cgroup sets."""
    kib = dict(re.findall(r"(\w+):\s+(\d+) kB", (PROC / "meminfo").read_text()))
    limits = [Memory(1024 * int(kib["MemTotal"]), 1024 * int(kib["MemAvailable"]))]
    for folder in _cgroup_folders("memory"):
        for total in _numbers(folder / "memory.max", folder / "memory.limit_in_bytes"):
            if total < limits[0].total:
                stat = dict(map(str.split, _text(folder / "memory.stat").splitlines()))
                used = ("anon", "shmem") if "anon" in stat else ("total_rss", "total_shmem")
                limits.append(Memory(total, max(total - sum(int(stat.get(name, 0)) for name in used), 0)))
    return limits


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors, for cgroup v1 and v2.

    Inside a container, some of these folders do not exist.
    """
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (CGROUPS / (controllers and controller) / each for each in (group, *group.parents))


def _numbers(*files: Path) -> list[int]:
    """Return the files' numbers, without the "max" or -1 that stands for no limit."""
    return [int(word) for file in files for word in _text(file).split() if word.isdigit()]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
