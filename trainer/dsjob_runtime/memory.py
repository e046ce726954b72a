"""A container's memory, from its cgroup."""

import contextlib
from pathlib import Path
from typing import NamedTuple

CGROUP = Path("/sys/fs/cgroup")
_NO_LIMIT = 1 << 62  # version 1 says so with a number


class Limited(NamedTuple):
    used: int  # without cached files, which give way
    limit: int


def limited_memory(cgroup: Path = CGROUP) -> Limited | None:
    """None if it has no limit."""
    for folder, limit_file, kinds in (
        (cgroup, "memory.max", ("anon", "shmem")),  # version 2
        (cgroup / "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        with contextlib.suppress(OSError, ValueError):  # no such version, or "max"
            if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                return Limited(sum(int(counts.get(kind, 0)) for kind in kinds), limit)
    return None
