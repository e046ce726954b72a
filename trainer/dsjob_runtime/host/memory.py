"""Read a container's memory usage and limit from its cgroup."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_NO_LIMIT = 1 << 62  # cgroup v1 reports "no limit" as a huge number


class CgroupMemory(NamedTuple):
    used: int  # excludes the page cache, which is reclaimable
    limit: int


def cgroup_memory(cgroup: Path = CGROUP, membership: Path = _MEMBERSHIP) -> CgroupMemory | None:
    """Return usage and limit of the enclosing cgroup with the least free memory, if any."""
    limits = []
    for controller, limit_file, kinds in (
        ("", "memory.max", ("anon", "shmem")),  # cgroup v2
        ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        for folder in _enclosing(cgroup / controller, controller, membership):
            with contextlib.suppress(OSError, ValueError):  # not this cgroup version, or "max"
                if (limit := int((folder / limit_file).read_text())) < _NO_LIMIT:
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    limits.append(
                        CgroupMemory(sum(int(counts.get(kind, 0)) for kind in kinds), limit)
                    )
    return min(limits, key=lambda memory: memory.limit - memory.used, default=None)


def _enclosing(root: Path, controller: str, membership: Path) -> Iterator[Path]:
    """Yield the cgroups that contain this process.

    In a container its cgroup is the root. Under systemd or Slurm it is nested deeper.
    """
    yield root
    with contextlib.suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                relative = Path(path.lstrip("/"))
                yield from (root / group for group in (relative, *relative.parents) if group.name)
