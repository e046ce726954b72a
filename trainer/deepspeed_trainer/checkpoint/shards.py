"""Tensor shards in files. Each rank writes the shards that it owns.

The files are safetensors. Each key is the JSON of a shard's name, kind, shape, block and start.
"""

import itertools
import json
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from deepspeed_trainer.checkpoint.index import FileContents
from deepspeed_trainer.contracts import Tensors
from deepspeed_trainer.engines.base import WEIGHT, TensorShard
from deepspeed_trainer.memory import fit_buffer_size
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.weights import save_buffers, serialize

_FILE_BYTES = 256 << 20  # a power of two, because PyTorch rounds pinned memory up to one
_ALIGNMENT = 8  # enough for any dtype

Files = dict[str, dict[str, int]]  # each file's `bytes` and `crc32`, by name


class WrittenFiles(NamedTuple):
    """What one rank has written."""

    files: Files
    contents: dict[str, FileContents]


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


def write_files(packed: Iterable[Tensors], folder: Storage, rank: int) -> WrittenFiles:
    """Write each buffer that `pack` filled to a file."""
    written = WrittenFiles({}, {})
    for index, tensors in enumerate(packed):
        folder.make_folder()
        name = f"rank-{rank:05d}-{index:04d}.safetensors"
        # The weights come first, so that an export reads them with one request.
        header, values = serialize(dict(sorted(tensors.items(), key=_is_optimizer_state)))
        crc32 = save_buffers([header, *values], folder, name)
        written.files[name] = {"crc32": crc32, "bytes": len(header) + sum(map(len, values))}
        written.contents[name] = FileContents.parse(header)
    return written


def write_shards(
    shards: Iterable[TensorShard], folder: Storage, rank: int, local_ranks: int = 1
) -> WrittenFiles:
    """Write the shards that this rank owns, through a single reused buffer."""
    return write_files(pack(shards, itertools.repeat(new_buffer(local_ranks))), folder, rank)


def checksum(folder: Storage, name: str) -> int:
    """Return a file's CRC-32."""
    crc32 = 0
    with folder.open(name) as file:
        while data := file.read(1 << 24):
            crc32 = zlib.crc32(data, crc32)
    return crc32


def _is_optimizer_state(item: tuple[str, torch.Tensor]) -> bool:
    return bool(json.loads(item[0])[1] != WEIGHT)
