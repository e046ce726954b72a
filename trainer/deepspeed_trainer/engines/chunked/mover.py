"""Moves chunks in the background. One thread does it in order, so room that one move makes is
there for the next, and nothing is read before it was written."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from deepspeed_trainer.contracts import Placement
from deepspeed_trainer.engines.chunked.tiers import DISK, Disk, Memory
from deepspeed_trainer.engines.chunked.trace import Key

T = TypeVar("T")


@dataclass(eq=False)
class Chunk:
    """As it will be once the moves that were ordered are done."""

    key: Key
    size: int  # bytes
    memory: Memory | None = None
    buffer: "Future[torch.Tensor] | None" = None
    offset: int | None = None  # its place on the disk
    is_on_disk: bool = False  # as it is now
    is_filled: bool = False
    is_copy: bool = False  # its owner can make it again, so it is dropped rather than moved
    holders: int = 0
    last_use: Any = None  # a CUDA event, since a GPU runs behind its program


class Mover:
    def __init__(self, device: torch.device, disk: Disk | None) -> None:
        self.moved = collections.Counter[str]()  # bytes, by "from-to"
        self.waited = 0.0
        self.placements: list[Placement] | None = None
        self._disk = disk
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "chunks", self._begin)
        self._failure: BaseException | None = None

    def bring(self, chunk: Chunk, target: Memory) -> None:
        """From another memory or the disk. One that was never filled is zeros."""
        source, old, offset, last_use = chunk.memory, chunk.buffer, chunk.offset, chunk.last_use
        disk = self._disk if chunk.is_on_disk else None

        def move() -> torch.Tensor:
            buffer = target.take(chunk.size)
            if source and old:
                _await(last_use)
                buffer.copy_(old.result())  # it returns when the copy is done
                source.give_back(old.result())
            elif disk and offset is not None:
                disk.file.read(buffer, offset)
            else:
                _clear(buffer)
            _await(self._stream)
            self.note(chunk.key, target.name)
            return buffer

        if source or disk:
            self.moved[f"{source.name if source else DISK}-{target.name}"] += chunk.size
        if source:
            source.promised -= chunk.size
        target.promised += chunk.size
        chunk.memory, chunk.buffer, chunk.last_use = target, self.order(move), None

    def put_on_disk(self, chunk: Chunk) -> None:
        disk, buffer = self._disk, chunk.buffer
        assert disk
        assert buffer
        assert chunk.memory
        if not chunk.is_on_disk:
            offset = disk.reserve(chunk.size) if chunk.offset is None else chunk.offset
            chunk.offset, chunk.is_on_disk = offset, True
            self.moved[f"{chunk.memory.name}-{DISK}"] += chunk.size
            self.order(lambda: disk.file.write(buffer.result(), offset))
        self._vacate(chunk, DISK)

    def drop(self, chunk: Chunk) -> None:
        if self._disk and chunk.offset is not None:
            self._disk.vacate(chunk.offset, chunk.size)
        self._vacate(chunk, None)

    def order(self, action: Callable[[], T]) -> "Future[T]":
        def unless_failed() -> T:
            if self._failure:  # no one waits for a write, so whoever waits next is told
                raise self._failure
            try:
                return action()
            except BaseException as error:
                self._failure = error
                raise

        return self._thread.submit(unless_failed)

    def wait(self, future: "Future[T]") -> T:
        began = time.perf_counter()
        result = future.result()
        self.waited += time.perf_counter() - began
        return result

    def finish(self) -> None:
        """Returns when all that was ordered is done."""
        self.order(lambda: None).result()

    def note(self, key: Key, tier: str | None) -> None:
        if (placements := self.placements) is not None:
            placements.append(Placement(time.monotonic(), *key, tier))

    def close(self) -> None:
        self._thread.shutdown()

    def _vacate(self, chunk: Chunk, whereabouts: str | None) -> None:
        memory, buffer, last_use = chunk.memory, chunk.buffer, chunk.last_use

        def free() -> None:
            if memory and buffer:
                _await(last_use)
                memory.give_back(buffer.result())
            self.note(chunk.key, whereabouts)

        if memory:
            memory.promised -= chunk.size
        chunk.memory = chunk.buffer = chunk.last_use = None
        self.order(free)

    def _begin(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)


def _await(work: Any) -> None:
    if work is not None:
        work.synchronize()


def _clear(buffer: torch.Tensor) -> None:
    if buffer.is_cpu:
        buffer.numpy().fill(0)  # PyTorch would start a second team of threads for this one
    else:
        buffer.zero_()
