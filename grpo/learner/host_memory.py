"""Finds how much more of the host's memory this process may use. Slurm and containers limit that with a cgroup."""

from pathlib import Path

import psutil


def free_bytes(root: Path = Path("/")) -> int:
    """Returns the least that is left on the machine and in any cgroup of this process. File caches count as free."""
    free = [psutil.virtual_memory().available]
    if not (listing := root / "proc/self/cgroup").exists():
        return free[0]
    for line in listing.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            top, limit_file, counters = "sys/fs/cgroup", "memory.max", ("anon", "shmem")
        elif "memory" in controllers.split(","):
            top, limit_file, counters = "sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
        else:
            continue
        own = Path(path.lstrip("/"))
        for folder in (root / top / part for part in [own, *own.parents]):
            if (folder / limit_file).exists() and (limit := (folder / limit_file).read_text().strip()) != "max":
                used = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                free.append(int(limit) - sum(int(used.get(name, 0)) for name in counters))
    return min(free)
