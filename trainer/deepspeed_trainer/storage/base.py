"""What the trainer needs from the place where a run is stored."""

import collections
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

Buffer = bytes | memoryview
Guard = Callable[[], None]  # raises if its caller has lost the right to write


class FileInfo(NamedTuple):
    size: int
    tag: str | None = None  # an object store changes it whenever the contents change


class Range(NamedTuple):
    """Bytes of a file from `start`, as many as fit in `target`."""

    name: str
    start: int
    target: memoryview


def by_file(ranges: Iterable[Range]) -> dict[str, list[Range]]:
    """Group ranges by their file, in the order of their starts."""
    files = collections.defaultdict(list)
    for part in sorted(ranges, key=operator.attrgetter("start")):
        files[part.name].append(part)
    return files


class Log(Protocol):
    """A file that is open for appending."""

    def size(self) -> int:
        """Return the current size, including anything that another process appended."""

    def append(self, data: bytes) -> None: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None:
        """Make everything appended so far durable."""


class Storage(Protocol):
    """A folder of files, such as a run or one of its checkpoints.

    There is no rename, because buckets have none. A process can be killed during any write, so
    callers commit a set of files by writing a manifest last. `str()` gives the location, for
    messages. A bucket retries its requests, and raises JobError if they fail for good.
    """

    # Whether files can be appended to and renamed. Only then may other code write in `local_path`.
    is_posix: bool = True

    @property
    def name(self) -> str:
        """The last component of the location."""

    @property
    def verifies_writes(self) -> bool:
        """Whether a file's tag vouches for the bytes that were sent."""
        return False

    @property
    def parent(self) -> "Storage": ...

    def child(self, name: str) -> "Storage":
        """Return a subfolder, which need not exist."""

    def check(self, writable: bool) -> None:
        """Raise JobError if there is no such bucket, or it denies access."""

    def exists(self, name: str = "") -> bool:
        """Return whether a file or subfolder exists, or by default this folder."""

    def files(self) -> dict[str, FileInfo]:
        """Return all files, also those in subfolders, by their relative names."""

    def list(self, pattern: str) -> list[str]:
        """Return the sorted relative names that match a glob pattern."""

    def size(self, name: str) -> int:
        """Return a file's size in bytes. Raises FileNotFoundError."""

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading. Raises FileNotFoundError."""

    def read(self, name: str) -> bytes:
        """Return a file's contents. Raises FileNotFoundError."""

    def read_into(self, ranges: Iterable[Range]) -> None:
        """Fill the ranges' targets. Raises FileNotFoundError, or EOFError for a short file."""

    def make_folder(self) -> None:
        """Create this folder. On a file system, writes fail in one that was removed."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Open a file for writing. Its contents are durable once the context exits.

        What is written must not change until then, because a bucket sends it without a copy.
        """

    def write(self, name: str, data: bytes) -> None:
        """Write a file without waiting for it to be durable."""

    def commit(self, name: str, data: bytes, guard: Guard) -> None:
        """Write a file durably, unless `guard` raises just before it appears."""

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace a small file of fixed size with what `change` makes of it, or of None.

        A store with conditional writes calls `change` again if another writer came between.
        """

    def abort_uploads(self, names: Sequence[str], guard: Guard) -> None:
        """Abort unfinished uploads of these files and subfolders, and with them any `commit`."""

    def open_log(self, name: str) -> Log:
        """Open a file for appending, and create it if necessary. This needs `is_posix`."""

    def remove(self, name: str) -> None:
        """Remove a file if it exists."""

    def remove_all(self) -> None:
        """Remove this folder and as much of its contents as possible. Never raises."""

    def local_path(self, name: str = "") -> Path:
        """Return a real path to a file, or by default to this folder.

        A bucket has none. Code that does its own I/O goes through `transfer` or a `Mirror`.
        """
