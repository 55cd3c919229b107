"""The limits on memory and cores that cgroups (v1 and v2) and Slurm set."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
UNLIMITED = 1 << 20


def free_memory() -> int:
    """Returns the bytes that can be allocated without swapping. Cached files count as free."""
    free = [psutil.virtual_memory().available]
    for folder in _groups("memory"):
        limit = _words(folder, "memory.max", "memory.limit_in_bytes")
        if limit and limit[0] != "max":
            words = _words(folder, "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            held = ("anon", "shmem", "total_rss", "total_shmem")
            free.append(int(limit[0]) - sum(stat.get(name, 0) for name in held))
    return max(min(free), 0)


def cpu_quota() -> int:
    quotas = [UNLIMITED, int(os.environ.get("SLURM_CPUS_ON_NODE") or UNLIMITED)]
    for folder in _groups("cpu"):
        words = _words(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if words and words[0] not in ("max", "-1"):
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas)


def granted_memory() -> float:
    """Returns the bytes that Slurm has granted. A site need not enforce that with a cgroup."""
    names = "SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"
    per_node, per_cpu, cpus = (int(os.environ.get(name) or 0) for name in names)
    return (per_node or per_cpu * cpus) << 20 or math.inf


def _groups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of its ancestors."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, group = CGROUPS / (controllers and controller), Path(name.lstrip("/"))
                yield from (root / each for each in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    paths = (folder / name for name in names)
    return [word for path in paths if os.access(path, os.R_OK) for word in path.read_text().split()]
