"""Keeps each tier within its budget: which chunk makes room, and which is fetched ahead."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from deepspeed_trainer.contracts import Placement
from deepspeed_trainer.engines.chunked.mover import Chunk, Mover
from deepspeed_trainer.engines.chunked.tiers import DISK, Disk, Memory
from deepspeed_trainer.engines.chunked.trace import Key, Trace, Use
from dsjob_runtime.rank import records

_AHEAD = 10  # times the largest chunk's bytes: two updates' worth. More would displace too much.


class Store:
    def __init__(
        self, sizes: Mapping[str, int], memories: Sequence[Memory], disk: Disk | None
    ) -> None:
        """`sizes` are bytes by kind. The fastest memory comes first, and the host's last."""
        self.memories, self.disk, self._sizes = memories, disk, sizes
        self._mover = Mover(memories[0].device, disk)
        self._chunks: dict[Key, Chunk] = {}  # from the least recently used
        self._trace, self._is_following = Trace(), False

    def __contains__(self, key: Key) -> bool:
        return key in self._chunks and self._chunks[key].is_filled

    @contextlib.contextmanager
    def hold(
        self, *keys: Key, tier: int = 0, changing: bool = False, copy: bool = False
    ) -> Iterator[list[torch.Tensor]]:
        """Their bytes, which stay where they are meanwhile. A new chunk is zeros."""
        memory, chunks = self.memories[tier], [self._chunk(key) for key in keys]
        is_news = self._is_following and self._trace.see(Use(keys, tier))
        for chunk in chunks:
            chunk.holders += 1
            self._chunks[chunk.key] = self._chunks.pop(chunk.key)
        try:
            for chunk in chunks:
                if not self._fetch(chunk, memory):
                    raise MemoryError(f"The {memory.name} has no room for the chunks in use")
                if changing:
                    chunk.is_filled, chunk.is_on_disk, chunk.is_copy = True, False, copy
            if is_news:
                self._prefetch()
            yield [self._mover.wait(chunk.buffer) for chunk in chunks if chunk.buffer]
        finally:
            on_gpu = memory.device.type == "cuda"
            event = torch.cuda.current_stream(memory.device).record_event() if on_gpu else None
            for chunk in chunks:
                chunk.holders, chunk.last_use = chunk.holders - 1, event

    def nearest_tier(self, key: Key) -> int:
        memory = self._chunks[key].memory if key in self._chunks else None
        return self.memories.index(memory or self.memories[-1])

    def discard(self, *keys: Key) -> None:
        for key in keys:
            if chunk := self._chunks.pop(key, None):
                assert not chunk.holders
                self._mover.drop(chunk)

    @contextlib.contextmanager
    def following(self, learns: bool) -> Iterator[None]:
        """Around a step, or a pass that begins as one does."""
        self._trace.rewind()
        self._is_following = True
        try:
            yield
        finally:
            self._is_following = False
            (self._trace.learn if learns else self._trace.rewind)()

    def set_budget(self, memory: Memory, budget: int) -> None:
        shrinks, memory.budget = budget < memory.budget, budget
        if shrinks:
            self._make_room(memory, 0)
            self._mover.wait(self._mover.order(lambda: memory.trim(budget)))

    def figures(self) -> records.Chunks:
        """What was moved and waited for is since the last call."""
        mover = self._mover
        held = {memory.name: memory.promised for memory in self.memories}
        budgets = {memory.name: memory.budget for memory in self.memories}
        if self.disk:
            held[DISK], budgets[DISK] = self.disk.length, self.disk.budget
        figures = records.Chunks(held, budgets, dict(mover.moved), mover.waited)
        mover.moved.clear()
        mover.waited = 0.0
        return figures

    @contextlib.contextmanager
    def placements(self) -> Iterator[list[Placement]]:
        mover, placements = self._mover, list[Placement]()
        mover.finish()
        mover.placements = placements
        for key, chunk in self._chunks.items():
            if chunk.memory or chunk.is_on_disk:
                mover.note(key, chunk.memory.name if chunk.memory else DISK)
        try:
            yield placements
            mover.finish()  # it notes a move when that is done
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
        room, seen = _AHEAD * max(self._sizes.values()), set[Key]()
        for distance, use in enumerate(self._trace.coming()):
            for key in (key for key in use.keys if key not in seen):
                seen.add(key)
                if (room := room - self._sizes[key.kind]) < 0:
                    return
                if (chunk := self._chunk(key)).holders:
                    continue
                chunk.holders += 1
                has_come = self._fetch(chunk, self.memories[use.tier], distance)
                chunk.holders -= 1
                if not has_come:
                    return

    def _fetch(self, chunk: Chunk, target: Memory, due: int = -1) -> bool:
        """Nothing makes room for it that is needed before it is `due`."""
        if chunk.memory is target:
            return True
        host = self.memories[-1]
        by_way_of_host = chunk.is_on_disk and not chunk.memory and target is not host
        for memory in (host, target) if by_way_of_host else (target,):
            if not self._make_room(memory, chunk.size, due):
                return False
            self._mover.bring(chunk, memory)
        return True

    def _make_room(self, memory: Memory, size: int, due: int = -1, spills: bool = True) -> bool:
        """Belady's rule: that goes whose next use is furthest. With no trace, the stalest."""
        if memory.promised + size <= memory.budget:
            return True
        idle = [c for c in self._chunks.values() if c.memory is memory and not c.holders]
        for chunk in sorted(idle, key=lambda chunk: -self._trace.distance(chunk.key)):
            if self._trace.distance(chunk.key) <= due:
                break
            self._evict(chunk, memory, due, spills)
            if memory.promised + size <= memory.budget:
                return True
        return False

    def _evict(self, chunk: Chunk, memory: Memory, due: int, spills: bool) -> None:
        """With no disk, what the host can't hold goes to the GPU, so that their room adds up."""
        other = next((other for other in self.memories if other is not memory), None)
        if chunk.is_copy or not chunk.is_filled:
            self.discard(chunk.key)
        elif self.disk and memory is self.memories[-1]:
            self._mover.put_on_disk(chunk)
        elif spills and other and self._make_room(other, chunk.size, due, spills=False):
            self._mover.bring(chunk, other)
