"""The requests that a bucket needs, for any store that fsspec serves."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from deepspeed_trainer.storage.base import Buffer, FileInfo, Guard
from deepspeed_trainer.storage.retries import PreconditionFailed, no_bucket, retrier

T = TypeVar("T")

PART_BYTES = 16 << 20
_CONCURRENCY = 8
_TAG_KEYS = ("ETag", "etag", "generation")


class ObjectStore:
    """Objects by their URLs. Every request is retried, and raises as `Retrier.call` does."""

    verifies_writes = False

    def __init__(self, filesystem: Any) -> None:
        self._filesystem = filesystem

    @classmethod
    def for_url(cls, url: str) -> Self:
        import fsspec

        return cls(fsspec.url_to_fs(url, use_listings_cache=False)[0])

    def check_bucket(self, url: str) -> None:
        """Raise JobError unless the bucket exists."""
        bucket = "/".join(url.split("/")[:3])
        # The listing comes first, because `exists` hides a denial.
        if not (self.children(url) or retrier.call(url, lambda: self._filesystem.exists(bucket))):
            raise no_bucket(url)

    def size(self, url: str) -> int:
        info = retrier.call(url, lambda: self._filesystem.info(url))
        if info["type"] != "file":
            raise FileNotFoundError(url)
        return int(info["size"])

    def children(self, url: str) -> list[str]:
        """Return the names of the objects and the prefixes directly under a prefix.

        SeaweedFS goes on listing a prefix for a while after its last object is deleted.
        """
        with contextlib.suppress(FileNotFoundError):
            paths = retrier.call(url, lambda: self._filesystem.ls(url, detail=False))
            return [name for path in paths if (name := self._relative(path, url))]
        return []

    def walk(self, url: str) -> Iterator[tuple[str, FileInfo]]:
        """Yield every object under a prefix, by its relative name."""
        found = retrier.call(url, lambda: self._filesystem.find(url, detail=True))
        for path, info in found.items():
            if info["type"] == "file" and (name := self._relative(path, url)):
                tag = next((str(info[key]) for key in _TAG_KEYS if key in info), None)
                yield name, FileInfo(info["size"], tag)

    def get(self, url: str) -> bytes:
        return bytes(retrier.call(url, lambda: self._filesystem.cat_file(url)))

    def get_into(self, url: str, start: int, targets: Sequence[memoryview]) -> None:
        """Fill the targets, one after the other, with an object's bytes from `start`."""
        end = start + sum(map(len, targets))
        data = retrier.call(url, lambda: self._filesystem.cat_file(url, start=start, end=end))
        if len(data) != end - start:
            raise EOFError(f"{url} is too short")
        rest = memoryview(data)
        for target in targets:
            target[:], rest = rest[: len(target)], rest[len(target) :]

    def put(self, url: str, buffers: Sequence[Buffer]) -> None:
        def write() -> None:
            with self._filesystem.open(url, "wb") as file:
                for part in split(buffers):
                    file.write(b"".join(part))

        if sum(map(len, buffers)) <= PART_BYTES:
            retrier.call(url, lambda: self._filesystem.pipe_file(url, b"".join(buffers)))
        else:
            retrier.call(url, write)

    def commit(self, url: str, data: bytes, guard: Guard) -> None:
        guard()
        self.put(url, [data])

    def update(self, url: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace an object with what `change` makes of it. Repeat if another writer came first."""
        while True:
            with contextlib.suppress(PreconditionFailed):
                return self._try_update(url, change)

    def delete(self, url: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            retrier.call(url, lambda: self._filesystem.rm_file(url))

    def abort_uploads(self, url: str, names: Sequence[str], guard: Guard) -> None:
        """fsspec can't list unfinished uploads. Google's and Azure's expire after a week."""

    def _try_update(self, url: str, change: Callable[[bytes | None], bytes]) -> None:
        try:
            old = self.get(url)
        except FileNotFoundError:
            old = None
        self.put(url, [change(old)])

    def _relative(self, path: str, url: str) -> str:
        prefix = self._filesystem._strip_protocol(url).strip("/")
        return path.strip("/").removeprefix(prefix).lstrip("/")


def in_parallel(action: Callable[..., T], arguments: Iterable[Sequence[Any]]) -> list[T]:
    """Call `action` with each set of arguments, a few at a time. The first error ends them all."""
    if len(calls := list(arguments)) < 2:
        return list(itertools.starmap(action, calls))
    with ThreadPoolExecutor(_CONCURRENCY, "storage") as pool:
        return list(pool.map(lambda call: action(*call), calls))


def split(buffers: Sequence[Buffer], size: int = PART_BYTES) -> list[list[memoryview]]:
    """Cut the buffers, end to end, into parts of `size` bytes and a rest. Nothing is copied."""
    parts: list[list[memoryview]] = [[]]
    free = size
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            if not free:
                parts.append([])
                free = size
            taken, rest = rest[:free], rest[free:]
            parts[-1].append(taken)
            free -= len(taken)
    return parts
