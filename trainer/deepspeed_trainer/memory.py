"""Measuring a rank's memory, and tuning its allocator."""

import contextlib
import ctypes
import os
import resource
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import torch

from dsjob_runtime.host.memory import CGROUP, cgroup_memory

_MIN_BUFFER_BYTES = 1 << 20
_SAMPLE_SECONDS = 0.004
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def peak_memory(device: torch.device) -> int:
    """Return the peak of allocated GPU memory, or on a CPU the peak RSS, in bytes."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def free_memory(cgroup: Path = CGROUP) -> int:
    """Return the bytes of host memory that are available, within the container's limit."""
    free = psutil.virtual_memory().available
    container = cgroup_memory(cgroup)
    return min(free, container.limit - container.used) if container else free


def rank_memory(device: torch.device, local_ranks: int) -> int:
    """Return the size of a rank's GPU memory, or on a CPU its share of the worker's memory."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    total = psutil.virtual_memory().total
    container = cgroup_memory(CGROUP)
    return min(total, container.limit if container else total) // local_ranks


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, unless the user has tuned malloc.

    Otherwise each step on a CPU would page-fault its gradients and activations in again.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not is_tuned and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def fit_buffer_size(size: int, local_ranks: int) -> int:
    """Halve a buffer size until every local rank can hold a few such buffers."""
    share = free_memory() // (4 * local_ranks)
    while size > max(share, _MIN_BUFFER_BYTES):
        size //= 2
    return size


@contextlib.contextmanager
def sampling(measure: Callable[[], None]) -> Iterator[None]:
    """Call `measure` once now, and every few milliseconds from a thread while in the context."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            measure()

    measure()
    thread = threading.Thread(target=repeat, name="memory")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
