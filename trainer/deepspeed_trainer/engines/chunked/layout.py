"""The layout of parameters in chunks, and of each chunk across the ranks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

_ALIGNMENT = 64  # elements, which the fastest matrix kernels require
_PAGE = 2048  # 16-bit elements. Direct I/O transfers whole pages.
_FULL_SPEED_SIZE = 4 << 20  # elements at which a move or a collective reaches full speed
_CANDIDATES = 32  # chunk sizes to try
_CHUNKS_IN_USE = 4  # in the fastest memory at a time, which is the cost of a larger size


class Slot(NamedTuple):
    """The position of a parameter in a chunk."""

    name: str
    shape: torch.Size
    chunk: int
    start: int

    def within(self, chunk: torch.Tensor) -> torch.Tensor:
        """Return the parameter's flat view of the unsharded chunk."""
        return chunk[self.start : self.start + self.shape.numel()]


class Part(NamedTuple):
    """The overlap of a parameter with a rank's shard of a chunk."""

    slot: Slot
    start: int  # in the flattened parameter
    span: slice  # of the shard


@dataclass(frozen=True)
class Layout:
    """The assignment of parameters to chunks of equal size."""

    size: int  # of each chunk, in elements
    ranks: int
    chunks: list[list[Slot]]
    trained: int  # the number of chunks with trainable parameters, which come first

    @property
    def shard(self) -> int:
        """The number of elements in one rank's shard of a chunk."""
        return self.size // self.ranks

    def parts(self, chunk: int, rank: int) -> Iterator[Part]:
        """Yield the parts of parameters that lie in a rank's shard of a chunk."""
        first = rank * self.shard
        for slot in self.chunks[chunk]:
            start = max(slot.start, first)
            end = min(slot.start + slot.shape.numel(), first + self.shard)
            if start < end:
                yield Part(slot, start - slot.start, slice(start - first, end - first))


def lay_out(parameters: Mapping[str, torch.Tensor], ranks: int) -> Layout:
    """Pack parameters into chunks, of the least wasteful size from the minimum to twice that."""
    trained = {name: p.shape for name, p in parameters.items() if p.requires_grad}
    frozen = {name: p.shape for name, p in parameters.items() if not p.requires_grad}
    counts = [p.numel() for p in parameters.values()]
    minimum = max(*counts, min(sum(counts) // 64, _FULL_SPEED_SIZE), 1)

    def of_size(size: int) -> Layout:
        trained_chunks = _pack(trained, size, first=0)
        frozen_chunks = _pack(frozen, size, first=len(trained_chunks))
        return Layout(size, ranks, trained_chunks + frozen_chunks, trained=len(trained_chunks))

    sizes = {
        _round_up(minimum * (1 + n / _CANDIDATES), ranks * _PAGE) for n in range(_CANDIDATES + 1)
    }
    layouts = map(of_size, sorted(sizes))
    return min(layouts, key=lambda layout: layout.size * (len(layout.chunks) + _CHUNKS_IN_USE))


def _pack(shapes: Mapping[str, torch.Size], size: int, first: int) -> list[list[Slot]]:
    """Pack parameters in the model's order, which is close to the order of use."""
    chunks: list[list[Slot]] = []
    end = 0
    for name, shape in shapes.items():
        if not chunks or end + shape.numel() > size:
            chunks.append([])
            end = 0
        chunks[-1].append(Slot(name, shape, first + len(chunks) - 1, end))
        end += _round_up(shape.numel(), _ALIGNMENT)
    return chunks


def _round_up(count: float, unit: int) -> int:
    return math.ceil(count / unit) * unit
