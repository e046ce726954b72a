"""How much host memory is left."""

from pathlib import Path

import psutil

from dsjob_runtime.memory import CGROUP, limited_memory


def free_memory(cgroup: Path = CGROUP) -> int:
    """Of the machine, or under the container's limit."""
    free, container = psutil.virtual_memory().available, limited_memory(cgroup)
    return min(free, container.limit - container.used) if container else free
