"""How much host memory is left, and how much a rank has needed."""

import contextlib
import os
import resource
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

from dsjob_runtime.memory import CGROUP, limited_memory

_LEAST_BUFFER = 1 << 20
_SAMPLE_SECONDS = 0.004


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def free_memory(cgroup: Path = CGROUP) -> int:
    """Of the machine, or under the container's limit."""
    free, container = psutil.virtual_memory().available, limited_memory(cgroup)
    return min(free, container.limit - container.used) if container else free


def affordable(size: int) -> int:
    """For a buffer of which each rank may hold a few: this size, halved until they all fit."""
    share = free_memory() // (4 * int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    while size > max(share, _LEAST_BUFFER):
        size //= 2
    return size


@contextlib.contextmanager
def sampling(measure: Callable[[], None]) -> Iterator[None]:
    """Calls it at once, and then often, from another thread."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            measure()

    measure()
    (thread := threading.Thread(target=repeat, name="memory")).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
