"""Asynchronous transfers of chunks between tiers."""

import collections
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from deepspeed_trainer.engines.chunked.placements import Placement
from deepspeed_trainer.engines.chunked.tiers import DISK, Disk, Memory
from deepspeed_trainer.engines.chunked.trace import Key

T = TypeVar("T")


@dataclass(eq=False)
class Chunk:
    """The state of a chunk once all submitted moves have completed."""

    key: Key
    size: int  # bytes
    memory: Memory | None = None
    buffer: "Future[torch.Tensor] | None" = None
    offset: int | None = None  # in the disk's file
    is_on_disk: bool = False  # the disk's copy is up to date
    is_filled: bool = False
    is_recomputable: bool = False  # so eviction drops it instead of moving it
    holders: int = 0
    last_use: Any = None  # a CUDA event, since kernels run asynchronously


class Mover:
    """Moves chunks on one background thread.

    Moves run in order, so the memory that one frees is available to the next, and nothing is read
    before it has been written.
    """

    def __init__(self, device: torch.device, disk: Disk | None) -> None:
        self.moved = collections.Counter[str]()  # bytes, by "from-to"
        self.waited = 0.0
        self.placements: list[Placement] | None = None
        self._disk = disk
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(
            max_workers=1, thread_name_prefix="chunks", initializer=self._init_thread
        )
        self._failure: BaseException | None = None

    def move_to(self, chunk: Chunk, target: Memory) -> None:
        """Move a chunk into `target` from another memory or the disk. A new chunk is zeroed."""
        # Read these now: the chunk's fields change before the move runs.
        source, old, offset, last_use = chunk.memory, chunk.buffer, chunk.offset, chunk.last_use
        disk = self._disk if chunk.is_on_disk else None

        def move() -> torch.Tensor:
            buffer = target.acquire(chunk.size)
            if source and old:
                _synchronize(last_use)
                buffer.copy_(old.result())  # a blocking copy
                source.release(old.result())
            elif disk and offset is not None:
                disk.file.read(buffer, offset)
            else:
                _zero(buffer)
            _synchronize(self._stream)
            self.record(chunk.key, target.name)
            return buffer

        if source or disk:
            self.moved[f"{source.name if source else DISK}-{target.name}"] += chunk.size
        if source:
            source.reserved -= chunk.size
        target.reserved += chunk.size
        chunk.memory = target
        chunk.buffer = self.submit(move)
        chunk.last_use = None

    def move_to_disk(self, chunk: Chunk) -> None:
        """Evict a chunk to the disk. It is written only if the disk's copy is stale."""
        disk = self._disk
        buffer = chunk.buffer
        assert disk
        assert buffer
        assert chunk.memory
        if not chunk.is_on_disk:
            offset = disk.reserve(chunk.size) if chunk.offset is None else chunk.offset
            chunk.offset = offset
            chunk.is_on_disk = True
            self.moved[f"{chunk.memory.name}-{DISK}"] += chunk.size
            self.submit(lambda: disk.file.write(buffer.result(), offset))
        self._release(chunk, DISK)

    def drop(self, chunk: Chunk) -> None:
        """Free a chunk's memory and disk space."""
        if self._disk and chunk.offset is not None:
            self._disk.release(chunk.offset, chunk.size)
        self._release(chunk, None)

    def submit(self, action: Callable[[], T]) -> "Future[T]":
        """Run `action` on the background thread, after everything submitted before it."""

        def run() -> T:
            if self._failure:  # nothing waits for a write, so the next move raises its error
                raise self._failure
            try:
                return action()
            except BaseException as error:
                self._failure = error
                raise

        return self._thread.submit(run)

    def wait(self, future: "Future[T]") -> T:
        """Return the future's result, and count the time as waiting."""
        began = time.perf_counter()
        result = future.result()
        self.waited += time.perf_counter() - began
        return result

    def synchronize(self) -> None:
        """Block until all submitted moves have completed."""
        self.submit(lambda: None).result()

    def record(self, key: Key, tier: str | None) -> None:
        """Record a chunk's new tier, if a profile is being taken."""
        if (placements := self.placements) is not None:
            placements.append(Placement(time.monotonic(), *key, tier))

    def close(self) -> None:
        self._thread.shutdown()

    def _release(self, chunk: Chunk, tier: str | None) -> None:
        memory, buffer, last_use = chunk.memory, chunk.buffer, chunk.last_use

        def free() -> None:
            if memory and buffer:
                _synchronize(last_use)
                memory.release(buffer.result())
            self.record(chunk.key, tier)

        if memory:
            memory.reserved -= chunk.size
        chunk.memory = chunk.buffer = chunk.last_use = None
        self.submit(free)

    def _init_thread(self) -> None:
        if self._stream:
            torch.cuda.set_device(self._stream.device)
            torch.cuda.set_stream(self._stream)


def _synchronize(work: Any) -> None:
    if work is not None:
        work.synchronize()


def _zero(buffer: torch.Tensor) -> None:
    if buffer.is_cpu:
        buffer.numpy().fill(0)  # PyTorch would start a second thread pool for this thread
    else:
        buffer.zero_()
