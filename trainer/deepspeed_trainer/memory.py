"""How much host memory is left, and how much a rank has needed."""

import resource
from pathlib import Path

import psutil
import torch

from dsjob_runtime.memory import CGROUP, limited_memory


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def free_memory(cgroup: Path = CGROUP) -> int:
    """Of the machine, or under the container's limit."""
    free, container = psutil.virtual_memory().available, limited_memory(cgroup)
    return min(free, container.limit - container.used) if container else free
