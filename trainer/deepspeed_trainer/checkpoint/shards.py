"""Pieces of tensors in files. Each rank writes its own, and reads whichever parts it needs.

A file is safetensors. Each key is the JSON of a piece's name, kind, shape, block and start.
"""

import collections
import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch

from deepspeed_trainer.contracts import WEIGHT, Block, TensorShard
from deepspeed_trainer.memory import affordable
from deepspeed_trainer.weights import write_tensors

FILE_BYTES = 256 << 20  # a power of two, to which PyTorch rounds up pinned memory

Files = dict[str, dict[str, int]]  # each one's size and checksum
Shard = dict[str, torch.Tensor]


def new_buffer() -> torch.Tensor:
    return torch.empty(
        affordable(FILE_BYTES), dtype=torch.uint8, pin_memory=torch.cuda.is_initialized()
    )


def pack(pieces: Iterable[TensorShard], buffers: Iterator[torch.Tensor]) -> Iterator[Shard]:
    """Copy the pieces that this rank owns into buffers, cutting them where one is full."""
    shard: Shard = {}
    free = torch.empty(0, dtype=torch.uint8)
    for piece in (piece for piece in pieces if piece.owned):
        rest, start = piece.values.reshape(-1), piece.start
        while len(rest):
            if not len(free):
                yield from filter(None, [shard])
                shard, free = {}, next(buffers)
            part = rest[: len(free) // rest.itemsize]
            key = json.dumps([piece.name, piece.kind, piece.shape, piece.block, start])
            shard[key] = free[: part.nbytes].view(part.dtype).copy_(part)
            free = free[-(-part.nbytes // 8) * 8 :]  # aligned for any type
            rest, start = rest[len(part) :], start + len(part)
    yield from filter(None, [shard])


def write_shards(shards: Iterable[Shard], folder: Path, rank: int) -> Files:
    files = {}
    for number, shard in enumerate(shards):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"rank-{rank:05d}-{number:04d}.safetensors"
        files[path.name] = {"crc32": write_tensors(shard, path), "bytes": path.stat().st_size}
    return files


def write_pieces(pieces: Iterable[TensorShard], folder: Path, rank: int) -> Files:
    """With the memory of one file."""
    return write_shards(pack(pieces, itertools.repeat(new_buffer())), folder, rank)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            value = zlib.crc32(chunk, value)
    return value


@dataclass(frozen=True)
class _Saved:
    path: Path
    key: str
    shape: tuple[int, ...]
    block: Block | None
    start: int
    count: int


class ShardReader(Mapping[str, torch.Tensor]):
    """As a mapping, it gives whole weights."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        # Its own files come first. With the layout unchanged, a rank opens few others.
        files = sorted(folder.glob("rank-*.safetensors"))
        self._unread = sorted(files, key=lambda f: not f.name.startswith(f"rank-{rank:05d}-"))
        self._saved: dict[tuple[str, str], list[_Saved]] = collections.defaultdict(list)
        self._opened: tuple[Path, Any] | None = None

    def fill(self, piece: TensorShard) -> None:
        """Raises KeyError if the files lack any of it."""
        parts = self._find(piece.name, piece.kind)
        same_cut = (p for p in parts if (p.shape, p.block) == (piece.shape, piece.block))
        flat = piece.values.new_empty(piece.values.numel(), device="cpu")
        missing, end = len(flat), piece.start + len(flat)
        while missing and (saved := next(same_cut, None)):
            first, last = max(piece.start, saved.start), min(end, saved.start + saved.count)
            if first < last:
                values = self._read(saved)[first - saved.start : last - saved.start]
                flat[first - piece.start : last - piece.start] = values
                missing -= last - first
        if missing:
            flat = self._cut_anew(piece).reshape(-1)[piece.start : end]
        piece.values.copy_(flat.view(piece.values.shape))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._whole(name, WEIGHT)

    def __contains__(self, name: object) -> bool:
        return any(self._find(str(name), WEIGHT))

    def __iter__(self) -> Iterator[str]:
        while self._unread:
            self._index_next()
        return iter(
            [name for (name, kind), saved in self._saved.items() if kind == WEIGHT and saved]
        )

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _whole(self, name: str, kind: str) -> torch.Tensor:
        if not (parts := list(self._find(name, kind))):
            raise KeyError(name)
        whole = torch.empty(parts[0].shape, dtype=self._read(parts[0])[:1].dtype)
        if sum(part.count for part in parts) != whole.numel():
            raise KeyError(f"a part of the {kind} of {name}")
        for block in {part.block for part in parts}:
            values = whole.narrow(*block) if block else whole
            self.fill(TensorShard(name, kind, values, parts[0].shape, block))
        return whole

    def _cut_anew(self, piece: TensorShard) -> torch.Tensor:
        """A piece's block, where tensor parallelism cut the saved ones in another way."""
        parts = list(self._find(piece.name, piece.kind))
        if not parts or any(p.shape != piece.shape or p.block == piece.block for p in parts):
            raise KeyError(f"the {piece.kind} of {piece.name}, of shape {list(piece.shape)}")
        whole = self._whole(piece.name, piece.kind)
        return whole.narrow(*piece.block) if piece.block else whole

    def _find(self, name: str, kind: str) -> Iterator[_Saved]:
        known, seen = self._saved[name, kind], 0
        while seen < len(known) or self._unread:
            if seen < len(known):
                yield known[seen]
                seen += 1
            else:
                self._index_next()

    def _index_next(self) -> None:
        file = self._open(path := self._unread.pop(0))
        for key in file.keys():  # noqa: SIM118 (it is no dict)
            name, kind, shape, block, start = json.loads(key)
            count = math.prod(file.get_slice(key).get_shape())
            saved = _Saved(path, key, tuple(shape), block and Block(*block), start, count)
            self._saved[name, kind].append(saved)

    def _read(self, saved: _Saved) -> Any:
        return self._open(saved.path).get_slice(saved.key)

    def _open(self, path: Path) -> Any:
        """One at a time, or every page that was ever read would stay mapped."""
        if not self._opened or self._opened[0] != path:
            self._opened = path, safetensors.safe_open(path, "pt")
        return self._opened[1]
