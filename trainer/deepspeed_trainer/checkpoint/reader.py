"""Reads saved tensor shards into any layout of ranks."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Self

import torch

from deepspeed_trainer.checkpoint.index import ShardIndex, TensorKey
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from deepspeed_trainer.storage.base import Range, Storage
from deepspeed_trainer.weights import SAFETENSORS_DTYPES, as_bytes

_DTYPES = {name: dtype for dtype, name in SAFETENSORS_DTYPES.items()}


class Slice(NamedTuple):
    """The values from `start` to `end` of a flattened tensor or block."""

    tensor: TensorKey
    start: int
    end: int

    @classmethod
    def of(cls, shard: TensorShard) -> Self:
        tensor = TensorKey(shard.name, shard.kind, tuple(shard.shape), shard.block)
        return cls(tensor, shard.start, shard.start + shard.values.numel())


class ShardReader(Mapping[str, torch.Tensor]):
    """Fills shards from a folder of saved ones. As a mapping, it returns unsharded weights."""

    def __init__(self, folder: Storage, index: ShardIndex | None = None) -> None:
        """Without an index, this reads the header of every file."""
        self._folder = folder
        self._index = index or ShardIndex.scan(folder)
        self.expect([], window_bytes=0)

    def expect(self, slices: Iterable[Slice], window_bytes: int) -> None:
        """Announce reads in their order, so that a request to a file can serve many of them."""
        self._expected = dict.fromkeys(filter(self._has, slices))
        self._window_bytes = window_bytes
        self._window: dict[Slice, torch.Tensor | None] = {}

    def expect_weights(self, names: Iterable[str], window_bytes: int) -> None:
        blocks = (block for name in names for block in self._index.blocks(name, WEIGHT))
        self.expect((Slice(block, 0, block.numel) for block in blocks), window_bytes)

    def fill(self, shard: TensorShard) -> None:
        """Copy the saved values into a shard. Raises KeyError if the files lack any of them."""
        if not shard.values.numel():
            return
        wanted = Slice.of(shard)
        flat = self._take(wanted) if self._has(wanted) else self._reshard(wanted)
        shard.values.copy_(flat.view(shard.values.shape))

    def full_tensor(self, name: str, kind: str) -> torch.Tensor:
        """Assemble an unsharded tensor. Raises KeyError if the files lack any of it."""
        if not (blocks := list(self._index.blocks(name, kind))):
            raise KeyError(name)
        first = blocks[0]
        if sum(block.numel for block in blocks) != first._replace(block=None).numel:
            raise KeyError(f"a part of the {kind} of {name}")
        if not first.block:
            return self._take(Slice(first, 0, first.numel)).view(first.shape)
        full = torch.empty(first.shape, dtype=self._dtype(first), device="cpu")
        for block in blocks:
            values = full.narrow(*block.block) if block.block else full
            values.copy_(self._take(Slice(block, 0, block.numel)).view(values.shape))
        return full

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.full_tensor(name, WEIGHT)

    def __contains__(self, name: object) -> bool:
        return bool(self._index.blocks(str(name), WEIGHT))

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.names(WEIGHT))

    def __len__(self) -> int:
        return len(self._index.names(WEIGHT))

    def _has(self, wanted: Slice) -> bool:
        return wanted.tensor in self._index.blocks(wanted.tensor.name, wanted.tensor.kind)

    def _dtype(self, tensor: TensorKey) -> torch.dtype:
        return _DTYPES[self._index.dtype(tensor)]

    def _reshard(self, wanted: Slice) -> torch.Tensor:
        """Return values from files with another tensor-parallel layout."""
        name, kind, shape, block = wanted.tensor
        if {saved.shape for saved in self._index.blocks(name, kind)} != {shape}:
            raise KeyError(f"the {kind} of {name}, of shape {list(shape)}")
        full = self.full_tensor(name, kind)
        return (full.narrow(*block) if block else full).reshape(-1)[wanted.start : wanted.end]

    def _take(self, wanted: Slice) -> torch.Tensor:
        if wanted in self._expected:
            self._window = {}  # freed first
            self._window = self._read(self._next_window(wanted))
        source = self._window if wanted in self._window else self._read([wanted])
        if (flat := source.pop(wanted)) is None:
            raise KeyError(f"a part of the {wanted.tensor.kind} of {wanted.tensor.name}")
        return flat

    def _next_window(self, first: Slice) -> list[Slice]:
        """Remove `first` from the expected reads, with as many of the next as fit in a window."""
        expected = list(self._expected)
        window: list[Slice] = []
        size = 0
        for wanted in expected[expected.index(first) :]:
            size += (wanted.end - wanted.start) * self._dtype(wanted.tensor).itemsize
            if window and size > self._window_bytes:
                break
            window.append(wanted)
            del self._expected[wanted]
        return window

    def _read(self, slices: list[Slice]) -> dict[Slice, torch.Tensor | None]:
        """Return each slice's values, or None for one that the files do not cover."""
        values: dict[Slice, torch.Tensor | None] = {}
        ranges = []
        for wanted in slices:
            tensor, start, end = wanted
            flat = torch.empty(end - start, dtype=self._dtype(tensor), device="cpu")
            target, size, missing = as_bytes(flat), flat.itemsize, end - start
            for file, offset, first, count in self._index.pieces(tensor, start, end, size):
                position = (first - start) * size
                ranges.append(Range(file, offset, target[position : position + count * size]))
                missing -= count
            values[wanted] = None if missing else flat
        self._folder.read_into(ranges)
        return values
