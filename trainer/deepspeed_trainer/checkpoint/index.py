"""The index of a checkpoint: which bytes of which file hold each part of each tensor."""

import collections
import functools
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from deepspeed_trainer.engines.base import Block
from deepspeed_trainer.storage.base import Range, Storage

SHARD_FILES = "rank-*.safetensors"


class TensorKey(NamedTuple):
    """A tensor, or one block of it."""

    name: str
    kind: str
    shape: tuple[int, ...]
    block: Block | None

    @property
    def numel(self) -> int:
        if not self.block:
            return math.prod(self.shape)
        return math.prod(self.shape) // self.shape[self.block.dim] * self.block.length


class FileContents(NamedTuple):
    """The shards in one file."""

    header_bytes: int
    shards: list[tuple[str, int, int, int]]  # the tensor as JSON, start, count, offset in the data

    @classmethod
    def parse(cls, header: bytes) -> Self:
        """Read a safetensors header, with the 8 bytes of its length."""
        shards = []
        for key, entry in json.loads(header[8:]).items():
            if key != "__metadata__":
                tensor, _, start = key[:-1].rpartition(", ")
                tensor += f', "{entry["dtype"]}"]'
                shards.append((tensor, int(start), entry["shape"][0], entry["data_offsets"][0]))
        return cls(len(header), shards)


class Piece(NamedTuple):
    """`count` values of a flattened tensor from `start`, at a byte offset in a file."""

    file: str
    offset: int
    start: int
    count: int  # type: ignore[assignment]


@dataclass(frozen=True)
class ShardIndex:
    """The index as a manifest stores it.

    Ranks mostly lay their files out alike, so a tensor's shards are stored as runs of
    `[file, stride, length, start, count, offset]`: `length` consecutive shards of `count` values
    from `start`, each at `offset` in the data of every `stride`-th file from `file`.
    """

    files: list[Any]  # each file's name, and the size of its header
    tensors: list[Any]  # each tensor's name, kind, shape, block, dtype and runs

    @classmethod
    def build(cls, contents: Mapping[str, FileContents]) -> Self:
        # Every rank's first file, then every rank's second, and so on.
        names = sorted(contents, key=lambda name: name.split("-")[::-1])
        tensors: dict[str, list[list[int]]] = collections.defaultdict(list)
        for number, name in enumerate(names):
            for tensor, start, count, offset in contents[name].shards:
                if runs := tensors[tensor]:
                    file, stride, length, first, *place = run = runs[-1]
                    is_next = start == first + length * count and place == [count, offset]
                    if is_next and (length == 1 or number == file + length * stride):
                        run[1:3] = (number - file) // length, length + 1
                        continue
                runs.append([number, 1, 1, start, count, offset])
        return cls(
            files=[[name, contents[name].header_bytes] for name in names],
            tensors=[[*json.loads(tensor), runs] for tensor, runs in tensors.items()],
        )

    @classmethod
    def scan(cls, folder: Storage) -> Self:
        """Build the index from the files' headers, since a manifest of format 1 has none."""
        names = folder.list(SHARD_FILES)
        sizes = _read_starts(folder, dict.fromkeys(names, 8))
        headers = _read_starts(folder, {n: 8 + int.from_bytes(sizes[n], "little") for n in names})
        return cls.build({name: FileContents.parse(header) for name, header in headers.items()})

    def blocks(self, name: str, kind: str) -> Iterable[TensorKey]:
        """Return the blocks that a tensor was saved in, or the whole tensor as the only one."""
        return self._by_name.get((name, kind), {})

    def names(self, kind: str) -> list[str]:
        return [name for name, saved_kind in self._by_name if saved_kind == kind]

    def dtype(self, tensor: TensorKey) -> str:
        """Return a tensor's dtype as safetensors spells it."""
        return self._by_name[tensor[:2]][tensor][0]

    def pieces(self, tensor: TensorKey, start: int, end: int, itemsize: int) -> Iterator[Piece]:
        """Yield what was saved of a tensor's values from `start` to `end`."""
        for file, stride, length, first, count, offset in self._by_name[tensor[:2]][tensor][1]:
            for n in range(
                max(0, (start - first) // count), min(length, -((first - end) // count))
            ):
                name, header_bytes = self.files[file + n * stride]
                saved = first + n * count
                low, high = max(start, saved), min(end, saved + count)
                yield Piece(name, header_bytes + offset + (low - saved) * itemsize, low, high - low)

    @functools.cached_property
    def _by_name(self) -> dict[tuple[str, str], dict[TensorKey, tuple[str, list[Any]]]]:
        found: dict[tuple[str, str], dict[TensorKey, tuple[str, list[Any]]]] = {}
        for name, kind, shape, block, dtype, runs in self.tensors:
            key = TensorKey(name, kind, tuple(shape), Block._make(block) if block else None)
            found.setdefault((name, kind), {})[key] = dtype, runs
        return found


def _read_starts(folder: Storage, sizes: Mapping[str, int]) -> dict[str, bytes]:
    ranges = [Range(name, 0, memoryview(bytearray(size))) for name, size in sizes.items()]
    folder.read_into(ranges)
    return {name: bytes(target) for name, _, target in ranges}
