"""Where each parameter lies in the chunks, and which part of a chunk a rank keeps."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

_ALIGNMENT = 64  # elements, as the fastest kernels want of a matrix
_PAGE = 2048  # elements of 16 bits. Direct I/O takes whole pages.
_ENOUGH = 4 << 20  # elements, from which a move or a collective runs at full speed
_CANDIDATES = 32
_IN_USE = 4  # so many chunks' worth of the fastest memory is the price of their size


class Slot(NamedTuple):
    name: str
    shape: torch.Size
    chunk: int
    start: int

    def within(self, chunk: torch.Tensor) -> torch.Tensor:
        return chunk[self.start : self.start + self.shape.numel()]


class Part(NamedTuple):
    """What a rank's shard of a chunk has of a parameter."""

    slot: Slot
    start: int  # in the flattened parameter
    span: slice  # of the shard


@dataclass(frozen=True)
class Layout:
    size: int  # of each chunk, in elements
    ranks: int
    chunks: list[list[Slot]]
    trained: int  # so many chunks, the first ones, have the trained parameters

    @property
    def shard(self) -> int:
        return self.size // self.ranks

    def parts(self, chunk: int, rank: int) -> Iterator[Part]:
        first = rank * self.shard
        for slot in self.chunks[chunk]:
            start = max(slot.start, first)
            end = min(slot.start + slot.shape.numel(), first + self.shard)
            if start < end:
                yield Part(slot, start - slot.start, slice(start - first, end - first))


def lay_out(parameters: Mapping[str, torch.Tensor], ranks: int) -> Layout:
    """With the size that wastes least, of those from the least that will do to twice that."""
    trained = {name: p.shape for name, p in parameters.items() if p.requires_grad}
    frozen = {name: p.shape for name, p in parameters.items() if not p.requires_grad}
    counts = [p.numel() for p in parameters.values()]
    least = max(*counts, min(sum(counts) // 64, _ENOUGH), 1)

    def of_size(size: int) -> Layout:
        first = _packed(trained, size, 0)
        return Layout(size, ranks, first + _packed(frozen, size, len(first)), len(first))

    sizes = {_rounded(least * (1 + n / _CANDIDATES), ranks * _PAGE) for n in range(_CANDIDATES + 1)}
    layouts = map(of_size, sorted(sizes))
    return min(layouts, key=lambda layout: layout.size * (len(layout.chunks) + _IN_USE))


def _packed(shapes: Mapping[str, torch.Size], size: int, first: int) -> list[list[Slot]]:
    """In the model's order, which is near to the order of use."""
    chunks: list[list[Slot]] = []
    end = 0
    for name, shape in shapes.items():
        if not chunks or end + shape.numel() > size:
            chunks.append([])
            end = 0
        chunks[-1].append(Slot(name, shape, first + len(chunks) - 1, end))
        end += _rounded(shape.numel(), _ALIGNMENT)
    return chunks


def _rounded(count: float, unit: int) -> int:
    return math.ceil(count / unit) * unit
