"""The places where a chunk can be. Only the mover's thread takes, fills and frees their memory."""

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
    def __init__(self, name: str, device: torch.device, budget: int, pins: bool = False) -> None:
        self.name, self.device, self.budget, self._pins = name, device, budget, pins
        self.promised = 0  # bytes, once the moves that were ordered are done
        self.taken = 0  # bytes now, with the spare buffers
        self._spare: list[torch.Tensor] = []  # kept, as new memory is slow to touch and to pin

    def take(self, size: int) -> torch.Tensor:
        for number, buffer in enumerate(self._spare):
            if len(buffer) == size:
                return self._spare.pop(number)
        self.trim(self.budget - size)
        buffer = self._allocate(size)
        self.taken += size
        return buffer

    def give_back(self, buffer: torch.Tensor) -> None:
        self._spare.append(buffer)

    def trim(self, most: int) -> None:
        while self._spare and self.taken > most:
            buffer = self._spare.pop()
            self.taken -= len(buffer)
            if self._pins:
                torch.cuda.check_error(_cuda().cudaHostUnregister(buffer.data_ptr()))

    def _allocate(self, size: int) -> torch.Tensor:
        if self.device.type != "cpu":
            return torch.empty(size, dtype=torch.uint8, device=self.device)
        # Unlike malloc's, this memory is aligned for direct I/O, and leaves when it is freed.
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
        buffer = torch.frombuffer(pages, dtype=torch.uint8)
        if self._pins:  # PyTorch's own pinned memory is rounded up, and kept once it is freed
            torch.cuda.check_error(_cuda().cudaHostRegister(buffer.data_ptr(), size, 0))
        return buffer


class File:
    """It has no name, so not even a killed rank leaves it behind."""

    def __init__(self, folder: Path, direct: bool) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        if direct:  # or the page cache would take the memory that we have just made free
            with contextlib.suppress(OSError):  # not every file system can
                flags = fcntl.fcntl(self._file, fcntl.F_GETFL)
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT)

    def write(self, buffer: torch.Tensor, offset: int) -> None:
        self._transfer(os.pwritev, buffer, offset)

    def read(self, buffer: torch.Tensor, offset: int) -> None:
        self._transfer(os.preadv, buffer, offset)

    def close(self) -> None:
        self._file.close()

    def _transfer(self, call: Callable[..., int], buffer: torch.Tensor, offset: int) -> None:
        rest = buffer.numpy().data
        try:
            while rest:  # a call takes 2 GiB at most
                if not (count := call(self._file.fileno(), [rest], offset)):
                    raise OSError(errno.EIO, "The file of chunks is cut short")
                rest, offset = rest[count:], offset + count
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._folder)) from error


class Disk:
    def __init__(self, folder: Path, budget: int) -> None:
        self.file, self.budget = File(folder, direct=True), budget
        self.length = 0
        self._vacant: dict[int, list[int]] = collections.defaultdict(list)  # offsets, by size

    def reserve(self, size: int) -> int:
        if self._vacant[size]:
            return self._vacant[size].pop()
        self.length += size
        return self.length - size

    def vacate(self, offset: int, size: int) -> None:
        self._vacant[size].append(offset)


def _cuda() -> Any:
    return torch.cuda.cudart()
