"""Eviction and prefetching of chunks."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from deepspeed_trainer.engines.chunked.mover import Chunk, Mover
from deepspeed_trainer.engines.chunked.placements import Placement
from deepspeed_trainer.engines.chunked.tiers import DISK, Disk, Memory
from deepspeed_trainer.engines.chunked.trace import Access, Key, Trace
from dsjob_runtime.rank import records

# How far to prefetch, in multiples of the largest chunk: two updates' worth. More would evict
# too much.
_PREFETCH_CHUNKS = 10


class Store:
    """Holds all chunks of a rank, and keeps each tier within its budget."""

    def __init__(
        self, sizes: Mapping[str, int], memories: Sequence[Memory], disk: Disk | None
    ) -> None:
        """`sizes` has the bytes of each kind. `memories` go from the fastest to the host's."""
        self.memories = memories
        self.disk = disk
        self._sizes = sizes
        self._mover = Mover(memories[0].device, disk)
        self._chunks: dict[Key, Chunk] = {}  # least recently used first
        self._trace = Trace()
        self._is_tracing = False

    def __contains__(self, key: Key) -> bool:
        return key in self._chunks and self._chunks[key].is_filled

    @contextlib.contextmanager
    def hold(
        self, *keys: Key, tier: int = 0, write: bool = False, recomputable: bool = False
    ) -> Iterator[list[torch.Tensor]]:
        """Fetch chunks into a tier and yield their buffers, which don't move until the block ends.

        A new chunk is zeroed. Pass `write` to write to the buffers, and with it `recomputable` if
        the caller can recompute the contents, so that eviction drops them.
        """
        memory = self.memories[tier]
        chunks = [self._chunk(key) for key in keys]
        is_new_access = self._is_tracing and self._trace.record(Access(keys, tier))
        for chunk in chunks:
            chunk.holders += 1
            self._chunks[chunk.key] = self._chunks.pop(chunk.key)
        try:
            for chunk in chunks:
                if not self._fetch(chunk, memory):
                    raise MemoryError(f"Not enough {memory.name} memory for the chunks in use")
                if write:
                    chunk.is_filled = True
                    chunk.is_on_disk = False
                    chunk.is_recomputable = recomputable
            if is_new_access:
                self._prefetch()
            yield [self._mover.wait(chunk.buffer) for chunk in chunks if chunk.buffer]
        finally:
            on_gpu = memory.device.type == "cuda"
            event = torch.cuda.current_stream(memory.device).record_event() if on_gpu else None
            for chunk in chunks:
                chunk.holders -= 1
                chunk.last_use = event

    def nearest_tier(self, key: Key) -> int:
        """Return the index of the memory that has a chunk, or else that of the host."""
        memory = self._chunks[key].memory if key in self._chunks else None
        return self.memories.index(memory or self.memories[-1])

    def discard(self, *keys: Key) -> None:
        for key in keys:
            if chunk := self._chunks.pop(key, None):
                assert not chunk.holders
                self._mover.drop(chunk)

    @contextlib.contextmanager
    def tracing(self, learns: bool) -> Iterator[None]:
        """Prefetch by the trace during a step, or during a pass that starts like a step.

        With `learns`, the accesses in the block become the new trace.
        """
        self._trace.rewind()
        self._is_tracing = True
        try:
            yield
        finally:
            self._is_tracing = False
            if learns:
                self._trace.learn()
            else:
                self._trace.rewind()

    def set_budget(self, memory: Memory, budget: int) -> None:
        """Change a memory's budget. A lower one evicts chunks and frees their memory at once."""
        shrinks = budget < memory.budget
        memory.budget = budget
        if shrinks:
            self._free_up(memory, 0)
            self._mover.wait(self._mover.submit(lambda: memory.trim(budget)))

    def stats(self) -> records.Chunks:
        """Return each tier's usage, and the bytes moved and time waited since the last call."""
        mover = self._mover
        held = {memory.name: memory.reserved for memory in self.memories}
        budgets = {memory.name: memory.budget for memory in self.memories}
        if self.disk:
            held[DISK] = self.disk.length
            budgets[DISK] = self.disk.budget
        stats = records.Chunks(held, budgets, dict(mover.moved), mover.waited)
        mover.moved.clear()
        mover.waited = 0.0
        return stats

    @contextlib.contextmanager
    def placements(self) -> Iterator[list[Placement]]:
        """Yield a list that has each chunk's current tier, and receives each move in the block."""
        mover = self._mover
        placements: list[Placement] = []
        mover.synchronize()
        mover.placements = placements
        for key, chunk in self._chunks.items():
            if chunk.memory or chunk.is_on_disk:
                mover.record(key, chunk.memory.name if chunk.memory else DISK)
        try:
            yield placements
            mover.synchronize()  # a move is recorded only when it completes
        finally:
            mover.placements = None

    def close(self) -> None:
        self.discard(*self._chunks)
        self._mover.close()
        for memory in self.memories:
            memory.trim(0)
        if self.disk:
            self.disk.file.close()

    def _chunk(self, key: Key) -> Chunk:
        if key not in self._chunks:
            self._chunks[key] = Chunk(key, self._sizes[key.kind])
        return self._chunks[key]

    def _prefetch(self) -> None:
        remaining = _PREFETCH_CHUNKS * max(self._sizes.values())
        seen: set[Key] = set()
        for distance, access in enumerate(self._trace.upcoming()):
            for key in (key for key in access.keys if key not in seen):
                seen.add(key)
                remaining -= self._sizes[key.kind]
                if remaining < 0:
                    return
                if (chunk := self._chunk(key)).holders:
                    continue
                chunk.holders += 1
                fetched = self._fetch(chunk, self.memories[access.tier], due=distance)
                chunk.holders -= 1
                if not fetched:
                    return

    def _fetch(self, chunk: Chunk, target: Memory, due: int = -1) -> bool:
        """Move a chunk to `target`, and return whether it fits.

        `due` is the number of accesses until it is needed. No chunk needed sooner is evicted.
        """
        if chunk.memory is target:
            return True
        host = self.memories[-1]
        via_host = chunk.is_on_disk and not chunk.memory and target is not host
        for memory in (host, target) if via_host else (target,):
            if not self._free_up(memory, chunk.size, due):
                return False
            self._mover.move_to(chunk, memory)
        return True

    def _free_up(self, memory: Memory, size: int, due: int = -1, may_spill: bool = True) -> bool:
        """Evict chunks until `size` bytes are free, and return whether that succeeded.

        The chunk whose next use is furthest goes first (Belady's algorithm). Without a trace, it is
        the least recently used.
        """
        if memory.reserved + size <= memory.budget:
            return True
        idle = [c for c in self._chunks.values() if c.memory is memory and not c.holders]
        for chunk in sorted(idle, key=lambda chunk: -self._trace.distance(chunk.key)):
            if self._trace.distance(chunk.key) <= due:
                break
            self._evict(chunk, memory, due, may_spill)
            if memory.reserved + size <= memory.budget:
                return True
        return False

    def _evict(self, chunk: Chunk, memory: Memory, due: int, may_spill: bool) -> None:
        """Drop a chunk or move it to another tier, if possible.

        Without a disk, the host spills to the GPU, so that their capacities add up.
        """
        other = next((other for other in self.memories if other is not memory), None)
        if chunk.is_recomputable or not chunk.is_filled:
            self.discard(chunk.key)
        elif self.disk and memory is self.memories[-1]:
            self._mover.move_to_disk(chunk)
        elif may_spill and other and self._free_up(other, chunk.size, due, may_spill=False):
            self._mover.move_to(chunk, other)
