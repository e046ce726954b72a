"""How much memory a rank has, and how much it has needed."""

import contextlib
import ctypes
import os
import resource
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

from dsjob_runtime.host.memory import CGROUP, limited_memory

_LEAST_BUFFER = 1 << 20
_SAMPLE_SECONDS = 0.004
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def free_memory(cgroup: Path = CGROUP) -> int:
    """Of the machine, or under the container's limit."""
    free, container = psutil.virtual_memory().available, limited_memory(cgroup)
    return min(free, container.limit - container.used) if container else free


def rank_memory(device: torch.device) -> int:
    """All of its GPU's, or its share of the host's or the container's."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total, container = psutil.virtual_memory().total, limited_memory(CGROUP)
    return min(total, container.limit if container else total) // _local_ranks()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so each step on a CPU would fault its gradients
    and activations in again. One who tunes malloc keeps those settings."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def affordable(size: int) -> int:
    """For a buffer of which each rank may hold a few: this size, halved until they all fit."""
    share = free_memory() // (4 * _local_ranks())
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


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
