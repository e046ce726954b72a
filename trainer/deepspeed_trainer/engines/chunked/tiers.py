"""The tiers that hold chunks. Only the mover's thread allocates, fills and frees their memory."""

import collections
import contextlib
import errno
import fcntl
import mmap
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

GPU, HOST, DISK = "gpu", "host", "disk"


class Memory:
    """A pool of byte buffers in GPU or host memory."""

    def __init__(self, name: str, device: torch.device, budget: int, pins: bool = False) -> None:
        self.name = name
        self.device = device
        self.budget = budget
        self._pins = pins
        self.reserved = 0  # bytes, once all submitted moves have completed
        self.allocated = 0  # bytes allocated now, including cached buffers
        self._cached: list[torch.Tensor] = []  # new memory is slow to fault in and to pin

    def acquire(self, size: int) -> torch.Tensor:
        """Return a buffer of `size` bytes, reusing a cached one if possible."""
        for index, buffer in enumerate(self._cached):
            if len(buffer) == size:
                return self._cached.pop(index)
        self.trim(self.budget - size)
        buffer = self._allocate(size)
        self.allocated += size
        return buffer

    def release(self, buffer: torch.Tensor) -> None:
        self._cached.append(buffer)

    def trim(self, limit: int) -> None:
        """Free cached buffers until at most `limit` bytes are allocated, or none is cached."""
        while self._cached and self.allocated > limit:
            buffer = self._cached.pop()
            self.allocated -= len(buffer)
            if self._pins:
                torch.cuda.check_error(_cuda().cudaHostUnregister(buffer.data_ptr()))

    def _allocate(self, size: int) -> torch.Tensor:
        if self.device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        # Unlike malloc's, this memory is aligned for direct I/O, and returns to the OS when freed.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        if self._pins:  # PyTorch's own pinned memory is rounded up, and cached when freed
            torch.cuda.check_error(_cuda().cudaHostRegister(buffer.data_ptr(), size, 0))
        return buffer


class File:
    """An unnamed temporary file, which not even a killed rank leaves behind."""

    def __init__(self, folder: Path, direct: bool) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        if direct:  # otherwise the page cache would use the memory that eviction just freed
            with contextlib.suppress(OSError):  # not every file system supports it
                flags = fcntl.fcntl(self._file, fcntl.F_GETFL)
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT)

    def write(self, buffer: torch.Tensor, offset: int) -> None:
        self._transfer(os.pwritev, buffer, offset)

    def read(self, buffer: torch.Tensor, offset: int) -> None:
        self._transfer(os.preadv, buffer, offset)

    def close(self) -> None:
        self._file.close()

    def _transfer(self, call: Callable[..., int], buffer: torch.Tensor, offset: int) -> None:
        remaining = buffer.numpy().data
        try:
            while remaining:  # one call transfers at most 2 GiB
                if not (count := call(self._file.fileno(), [remaining], offset)):
                    raise OSError(errno.EIO, "The chunk file is truncated")
                remaining = remaining[count:]
                offset += count
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._folder)) from error


class Disk:
    """Allocates space for chunks in a file."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.file = File(folder, direct=True)
        self.budget = budget
        self.length = 0
        self._free_offsets: dict[int, list[int]] = collections.defaultdict(list)  # by size

    def reserve(self, size: int) -> int:
        """Return the offset of an unused range of `size` bytes."""
        if self._free_offsets[size]:
            return self._free_offsets[size].pop()
        self.length += size
        return self.length - size

    def release(self, offset: int, size: int) -> None:
        self._free_offsets[size].append(offset)


def _cuda() -> Any:
    return torch.cuda.cudart()
