"""One rank's snapshot, in a file in memory: its shards' bytes, and then a header in JSON.

The file starts with the header's position, which is written last, so a torn snapshot has none. It
is never memory-mapped, so a rank that crashes cannot scribble on it.
"""

import contextlib
import functools
import json
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from pydantic import TypeAdapter

from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.engines.base import TensorShard

_HEADER_POSITION = struct.Struct("<QQ")  # its offset and length
_PIECE_BYTES = 32 << 20


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a snapshot is of."""

    id: str  # shared by all ranks' parts of one snapshot
    owner: str  # describes the job, the run, its settings and the rank
    state: RunState
    log_size: int = 0  # of metrics.jsonl, on rank 0
    log_tail: str = ""  # its last bytes, in hex


class _Entry(NamedTuple):
    offset: int
    dtype: str


Index = dict[str, _Entry]  # by `_key`

_ADAPTER = TypeAdapter(tuple[Header, Index])


class SnapshotFile:
    """A file that holds at most one snapshot, and keeps its memory for the next."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.header: Header | None = None
        self._index: Index = {}
        with contextlib.suppress(OSError, ValueError, struct.error), path.open("rb") as file:
            offset, length = _HEADER_POSITION.unpack(file.read(_HEADER_POSITION.size))
            if offset + length <= self.size:
                file.seek(offset)
                self.header, self._index = _ADAPTER.validate_json(file.read(length))

    @property
    def size(self) -> int:
        return self._path.stat().st_size

    def write(self, header: Header, shards: Iterable[TensorShard]) -> None:
        """Replace the snapshot. Raises OSError if there is no memory for it."""
        self.header, self._index = None, {}
        with self._path.open("r+b") as file:
            file.write(bytes(_HEADER_POSITION.size))
            for shard in shards:
                dtype = str(shard.values.dtype).removeprefix("torch.")
                self._index[_key(shard)] = _Entry(file.tell(), dtype)
                _write_values(file, shard.values)
            position = file.tell(), file.write(_ADAPTER.dump_json((header, self._index)))
            file.seek(0)  # this flushes the rest
            file.write(_HEADER_POSITION.pack(*position))
        self.header = header

    def fill(self, shard: TensorShard) -> bool:
        """Copy the saved values into a shard. Return False if exactly that shard is not here."""
        if not (entry := self._index.get(_key(shard))):
            return False
        flat = torch.empty(shard.values.numel(), dtype=getattr(torch, entry.dtype))
        with self._path.open("rb") as file:
            file.seek(entry.offset)
            is_complete = file.readinto(flat.view(torch.uint8).numpy().data) == flat.nbytes
        shard.values.copy_(flat.view(shard.values.shape))
        return is_complete

    def clear(self) -> None:
        """Drop the snapshot, and free its memory."""
        self.header, self._index = None, {}
        with contextlib.suppress(OSError):
            os.truncate(self._path, 0)


def _key(shard: TensorShard) -> str:
    position = shard.shape, shard.block, shard.start, shard.values.numel()
    return json.dumps([shard.name, shard.kind, *position])


def _write_values(file: BinaryIO, values: torch.Tensor) -> None:
    for piece in values.detach().contiguous().view(-1).view(torch.uint8).split(_PIECE_BYTES):
        on_host = piece if piece.is_cpu else _pinned_buffer()[: len(piece)].copy_(piece)
        file.write(on_host.numpy().data)


@functools.cache
def _pinned_buffer() -> torch.Tensor:
    return torch.empty(_PIECE_BYTES, dtype=torch.uint8, pin_memory=True)
