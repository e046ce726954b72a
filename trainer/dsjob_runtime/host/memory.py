"""A container's memory, from its cgroup."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_NO_LIMIT = 1 << 62  # version 1 says so with a number


class Limited(NamedTuple):
    used: int  # without cached files, which give way
    limit: int


def limited_memory(cgroup: Path = CGROUP, membership: Path = _MEMBERSHIP) -> Limited | None:
    """Under the limit that leaves least. None if it has no limit."""
    limits = []
    for controller, limit_file, kinds in (
        ("", "memory.max", ("anon", "shmem")),  # version 2
        ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        for folder in _enclosing(cgroup / controller, controller, membership):
            with contextlib.suppress(OSError, ValueError):  # no such version, or "max"
                if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    limits.append(Limited(sum(int(counts.get(kind, 0)) for kind in kinds), limit))
    return min(limits, key=lambda memory: memory.limit - memory.used, default=None)


def _enclosing(root: Path, controller: str, membership: Path) -> Iterator[Path]:
    """A container's own group is its root. Under systemd or Slurm, it lies further down."""
    yield root
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (root / group for group in (own, *own.parents) if group.name)
