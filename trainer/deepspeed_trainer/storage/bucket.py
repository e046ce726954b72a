"""Storage under a prefix of a bucket."""

import contextlib
import fnmatch
import glob
import io
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, cast

from deepspeed_trainer.storage.base import FileInfo, Guard, Log, Range, Storage, by_file
from deepspeed_trainer.storage.object_store import PART_BYTES, ObjectStore, in_parallel, split
from dsjob_runtime.failures import JobError

_MAX_GAP_BYTES = 64 << 10  # read and dropped, to save a request


@dataclass(frozen=True)
class BucketStorage(Storage):
    """A `Storage` at a URL. A file appears whole or not at all, and a folder is only a prefix."""

    store: ObjectStore = field(compare=False)
    url: str
    is_posix = False

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def verifies_writes(self) -> bool:
        return self.store.verifies_writes

    @property
    def parent(self) -> "BucketStorage":
        is_bucket = self.url.count("/") == 2
        return self if is_bucket else BucketStorage(self.store, self.url.rpartition("/")[0])

    def child(self, name: str) -> "BucketStorage":
        return BucketStorage(self.store, self._url(name))

    def check(self, writable: bool) -> None:
        self.store.check_bucket(self.url)
        if writable:
            self.write(probe := f".dsjob-check-{secrets.token_hex(4)}", b"")
            self.remove(probe)

    def exists(self, name: str = "") -> bool:
        if name:
            with contextlib.suppress(FileNotFoundError):
                return self.size(name) >= 0
        return any(self.store.walk(self._url(name)))

    def files(self) -> dict[str, FileInfo]:
        return dict(self.store.walk(self.url))

    def list(self, pattern: str) -> list[str]:
        first, _, rest = pattern.partition("/")
        if glob.has_magic(first):
            names = [n for n in self.store.children(self.url) if fnmatch.fnmatchcase(n, first)]
        else:
            names = [first] if rest or self.exists(first) else []
        if rest:
            names = [f"{name}/{inner}" for name in names for inner in self.child(name).list(rest)]
        return sorted(names)

    def size(self, name: str) -> int:
        return self.store.size(self._url(name))

    def open(self, name: str) -> BinaryIO:
        return io.BufferedReader(_Download(self, name), PART_BYTES)

    def read(self, name: str) -> bytes:
        return self.store.get(self._url(name))

    def read_into(self, ranges: Iterable[Range]) -> None:
        requests = (
            (self._url(name), start, targets)
            for name, in_file in by_file(ranges).items()
            for start, targets in _coalesce(in_file)
        )
        in_parallel(self.store.get_into, requests)

    def make_folder(self) -> None:
        pass

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        yield cast(BinaryIO, upload := _Upload())
        self.store.put(self._url(name), upload.buffers)

    def write(self, name: str, data: bytes) -> None:
        self.store.put(self._url(name), [data])

    def commit(self, name: str, data: bytes, guard: Guard) -> None:
        self.store.commit(self._url(name), data, guard)

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        self.store.update(self._url(name), change)

    def abort_uploads(self, names: Sequence[str], guard: Guard) -> None:
        self.store.abort_uploads(self.url, names, guard)

    def open_log(self, name: str) -> Log:
        raise NotImplementedError(f"{self} can't append to a file")

    def remove(self, name: str) -> None:
        self.store.delete(self._url(name))

    def remove_all(self) -> None:
        with contextlib.suppress(JobError, OSError):
            in_parallel(self.remove, zip(self.files()))

    def local_path(self, name: str = "") -> Path:
        raise NotImplementedError(f"{self} has no local path")

    def _url(self, name: str) -> str:
        return f"{self.url}/{name}" if name else self.url


def _coalesce(ranges: list[Range]) -> Iterator[tuple[int, list[memoryview]]]:
    """Turn a file's sorted ranges into requests: a start, and the buffers to fill from there."""
    spans: list[tuple[int, list[memoryview]]] = []
    end, dropped = 0, memoryview(bytearray(_MAX_GAP_BYTES))
    for _, start, target in ranges:
        if spans and 0 <= start - end <= _MAX_GAP_BYTES:
            spans[-1][1].extend((dropped[: start - end], target))
        else:
            spans.append((start, [target]))
        end = start + len(target)
    for start, targets in spans:
        for number, part in enumerate(filter(None, split(targets))):
            yield start + number * PART_BYTES, part


class _Upload:
    """Collects what is written without copying it, so that any part can be sent again."""

    def __init__(self) -> None:
        self.buffers: list[memoryview] = []

    def write(self, data: Any) -> int:
        self.buffers.append(memoryview(data))
        return len(data)


class _Download(io.RawIOBase):
    def __init__(self, folder: Storage, name: str) -> None:
        self._folder = folder
        self._name = name
        self._size = folder.size(name)
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readall(self) -> bytes:
        self.readinto(rest := bytearray(self._size - self._position))
        return bytes(rest)

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: self._size - self._position]
        self._folder.read_into([Range(self._name, self._position, target)])
        self._position += len(target)
        return len(target)
