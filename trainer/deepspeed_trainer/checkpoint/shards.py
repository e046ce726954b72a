"""Tensor shards in files. Each rank writes the shards that it owns, and reads any that it needs.

The files are safetensors. Each key is the JSON of a shard's name, kind, shape, block and start.
"""

import collections
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import safetensors
import torch

from deepspeed_trainer.contracts import Tensors
from deepspeed_trainer.engines.base import WEIGHT, Block, TensorShard
from deepspeed_trainer.memory import fit_buffer_size
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.weights import save_tensors

_FILE_BYTES = 256 << 20  # a power of two, because PyTorch rounds pinned memory up to one
_ALIGNMENT = 8  # enough for any dtype

Files = dict[str, dict[str, int]]  # each file's `bytes` and `crc32`, by name


def new_buffer(local_ranks: int) -> torch.Tensor:
    """Allocate host memory for one file."""
    size = fit_buffer_size(_FILE_BYTES, local_ranks)
    return torch.empty(size, dtype=torch.uint8, pin_memory=torch.cuda.is_initialized())


def pack(shards: Iterable[TensorShard], buffers: Iterator[torch.Tensor]) -> Iterator[Tensors]:
    """Copy the shards that this rank owns into buffers, and yield the tensors in each buffer.

    A shard that does not fit is continued in the next buffer.
    """
    packed: Tensors = {}
    free = torch.empty(0, dtype=torch.uint8)
    for shard in shards:
        if not shard.owned:
            continue
        rest, start = shard.values.reshape(-1), shard.start
        while len(rest):
            if not len(free):
                if packed:
                    yield packed
                packed = {}
                free = next(buffers)
            part = rest[: len(free) // rest.itemsize]
            key = json.dumps([shard.name, shard.kind, shard.shape, shard.block, start])
            packed[key] = free[: part.nbytes].view(part.dtype).copy_(part)
            free = free[math.ceil(part.nbytes / _ALIGNMENT) * _ALIGNMENT :]
            rest, start = rest[len(part) :], start + len(part)
    if packed:
        yield packed


def write_files(packed: Iterable[Tensors], folder: Storage, rank: int) -> Files:
    """Write each buffer that `pack` filled to a file."""
    files = {}
    for index, tensors in enumerate(packed):
        folder.make_folder()
        name = f"rank-{rank:05d}-{index:04d}.safetensors"
        crc32 = save_tensors(tensors, folder, name)
        files[name] = {"crc32": crc32, "bytes": folder.size(name)}
    return files


def write_shards(
    shards: Iterable[TensorShard], folder: Storage, rank: int, local_ranks: int = 1
) -> Files:
    """Write the shards that this rank owns, through a single reused buffer."""
    return write_files(pack(shards, itertools.repeat(new_buffer(local_ranks))), folder, rank)


def checksum(folder: Storage, name: str) -> int:
    """Return a file's CRC-32."""
    crc32 = 0
    with folder.open(name) as file:
        while data := file.read(1 << 24):
            crc32 = zlib.crc32(data, crc32)
    return crc32


@dataclass(frozen=True, kw_only=True)
class _SavedShard:
    file: str
    key: str
    shape: tuple[int, ...]
    block: Block | None
    start: int
    count: int


class ShardReader(Mapping[str, torch.Tensor]):
    """Reads saved shards into any layout of ranks. As a mapping, it returns unsharded weights."""

    def __init__(self, folder: Storage, rank: int = 0) -> None:
        self._folder = folder
        # Files are indexed on demand, this rank's first. In an unchanged layout it opens few more.
        files = folder.list("rank-*.safetensors")
        self._unindexed = sorted(files, key=lambda name: not name.startswith(f"rank-{rank:05d}-"))
        self._index: dict[tuple[str, str], list[_SavedShard]] = collections.defaultdict(list)
        self._opened: tuple[str, Any] | None = None

    def fill(self, shard: TensorShard) -> None:
        """Copy the saved values into a shard. Raises KeyError if the files lack any of them."""
        same_block = (
            saved
            for saved in self._find(shard.name, shard.kind)
            if saved.shape == shard.shape and saved.block == shard.block
        )
        flat = shard.values.new_empty(shard.values.numel(), device="cpu")
        missing = len(flat)
        end = shard.start + len(flat)
        while missing and (saved := next(same_block, None)):
            first, last = max(shard.start, saved.start), min(end, saved.start + saved.count)
            if first < last:
                values = self._read(saved)[first - saved.start : last - saved.start]
                flat[first - shard.start : last - shard.start] = values
                missing -= last - first
        if missing:
            flat = self._reshard(shard).reshape(-1)[shard.start : end]
        shard.values.copy_(flat.view(shard.values.shape))

    def full_tensor(self, name: str, kind: str) -> torch.Tensor:
        """Assemble an unsharded tensor. Raises KeyError if the files lack any of it."""
        if not (parts := list(self._find(name, kind))):
            raise KeyError(name)
        full = torch.empty(parts[0].shape, dtype=self._read(parts[0])[:1].dtype)
        if sum(part.count for part in parts) != full.numel():
            raise KeyError(f"a part of the {kind} of {name}")
        for block in {part.block for part in parts}:
            values = full.narrow(*block) if block else full
            self.fill(TensorShard(name, kind, values, parts[0].shape, block))
        return full

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.full_tensor(name, WEIGHT)

    def __contains__(self, name: object) -> bool:
        return any(self._find(str(name), WEIGHT))

    def __iter__(self) -> Iterator[str]:
        while self._unindexed:
            self._index_next_file()
        names = [name for (name, kind), saved in self._index.items() if kind == WEIGHT and saved]
        return iter(names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _reshard(self, shard: TensorShard) -> torch.Tensor:
        """Return a shard's block from files with another tensor-parallel layout."""
        parts = list(self._find(shard.name, shard.kind))
        if not parts or any(p.shape != shard.shape or p.block == shard.block for p in parts):
            raise KeyError(f"the {shard.kind} of {shard.name}, of shape {list(shard.shape)}")
        full = self.full_tensor(shard.name, shard.kind)
        return full.narrow(*shard.block) if shard.block else full

    def _find(self, name: str, kind: str) -> Iterator[_SavedShard]:
        """Yield a tensor's saved shards, indexing more files only as the caller asks for more."""
        indexed = self._index[name, kind]
        yielded = 0
        while yielded < len(indexed) or self._unindexed:
            if yielded < len(indexed):
                yield indexed[yielded]
                yielded += 1
            else:
                self._index_next_file()

    def _index_next_file(self) -> None:
        file = self._unindexed.pop(0)
        opened = self._open(file)
        for key in opened.keys():  # noqa: SIM118 (not a dict)
            name, kind, shape, block, start = json.loads(key)
            saved = _SavedShard(
                file=file,
                key=key,
                shape=tuple(shape),
                block=Block._make(block) if block else None,
                start=start,
                count=math.prod(opened.get_slice(key).get_shape()),
            )
            self._index[name, kind].append(saved)

    def _read(self, saved: _SavedShard) -> Any:
        return self._open(saved.file).get_slice(saved.key)

    def _open(self, file: str) -> Any:
        """Memory-map a file. Only one stays open, or every page ever read would stay mapped."""
        if not self._opened or self._opened[0] != file:
            self._opened = file, safetensors.safe_open(self._folder.local_path(file), "pt")
        return self._opened[1]
