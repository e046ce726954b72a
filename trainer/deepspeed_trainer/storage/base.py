"""What the trainer needs from the place where a run is stored."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, Protocol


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
    messages.
    """

    @property
    def name(self) -> str:
        """The last component of the location."""

    def child(self, name: str) -> "Storage":
        """Return a subfolder, which need not exist."""

    def exists(self, name: str = "") -> bool:
        """Return whether a file or subfolder exists, or by default this folder."""

    def list(self, pattern: str) -> list[str]:
        """Return the sorted relative names that match a glob pattern."""

    def size(self, name: str) -> int:
        """Return a file's size in bytes. Raises FileNotFoundError."""

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading. Raises FileNotFoundError."""

    def read(self, name: str) -> bytes:
        """Return a file's contents. Raises FileNotFoundError."""

    def make_folder(self) -> None:
        """Create this folder. Writes never do, so they fail in one that was removed."""

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Open a file for writing. Its contents are durable once the context exits."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file without waiting for it to be durable."""

    def write_if_absent(self, name: str, data: bytes) -> bool:
        """Write a file unless it exists, and return whether it was written."""

    def overwrite(self, name: str, data: bytes) -> None:
        """Write a file of fixed size in place, which succeeds even on a full disk if it exists."""

    def open_log(self, name: str) -> Log:
        """Open a file for appending, and create it if necessary."""

    def sync(self) -> None:
        """Make this folder's name, and the names of its files, durable."""

    def remove(self, name: str) -> None:
        """Remove a file if it exists."""

    def remove_all(self) -> None:
        """Remove this folder and as much of its contents as possible. Never raises."""

    def local_path(self, name: str = "") -> Path:
        """Return a real path to a file, or by default to this folder.

        This is only for code that does its own I/O: safetensors' memory maps, the trackers, the
        profiler and workloads. A remote implementation has to mirror that path.
        """
