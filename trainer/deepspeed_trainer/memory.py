"""How much host memory is left."""

import contextlib
from pathlib import Path

import psutil


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Of the machine, or under the container's limit. Cached files give way, so they are free."""
    free = psutil.virtual_memory().available
    for folder, limit, used in (
        (cgroup, "memory.max", ("anon", "shmem")),  # version 2
        (cgroup / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        with contextlib.suppress(OSError, ValueError):  # no such version, or "max"
            counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            taken = sum(int(counts.get(name, 0)) for name in used)
            free = min(free, int((folder / limit).read_text()) - taken)
    return free
