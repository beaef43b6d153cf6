"""Finds how much more of the host's memory this process may use. Slurm and containers limit that with a cgroup."""

from pathlib import Path
from typing import NamedTuple

import psutil


class _CgroupVersion(NamedTuple):
    """Says where one version of cgroups keeps its figures for memory."""

    top_folder: str
    limit_file: str
    counters: tuple[str, ...]  # those in memory.stat that are not file caches


_V1 = _CgroupVersion("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
_V2 = _CgroupVersion("sys/fs/cgroup", "memory.max", ("anon", "shmem"))


def free_bytes(root: Path = Path("/")) -> int:
    """Returns the least that is left on the machine and in any cgroup of this process. File caches count as free."""
    free = [psutil.virtual_memory().available]
    listing = root / "proc/self/cgroup"
    if not listing.exists():
        return free[0]
    for line in listing.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            version = _V2
        elif "memory" in controllers.split(","):
            version = _V1
        else:
            continue
        own = Path(path.lstrip("/"))
        for cgroup in [own, *own.parents]:
            left = _left_in(root / version.top_folder / cgroup, version)
            if left is not None:
                free.append(left)
    return min(free)


def _left_in(folder: Path, version: _CgroupVersion) -> int | None:
    """Returns the bytes that are left in one cgroup, or None if it has no limit."""
    limit_file = folder / version.limit_file
    if not limit_file.exists():
        return None
    limit = limit_file.read_text().strip()
    if limit == "max":
        return None
    used = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
    return int(limit) - sum(int(used.get(name, 0)) for name in version.counters)
