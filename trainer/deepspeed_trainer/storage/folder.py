"""Storage in a folder of a local or mounted file system."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self, cast

from deepspeed_trainer.storage.base import FileInfo, Guard, Log, Range, Storage, by_file


@dataclass(frozen=True)
class FolderStorage(Storage):
    """A `Storage` at a path."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.resolve().parent)

    def child(self, name: str) -> Self:
        return type(self)(self.path / name)

    def check(self, writable: bool) -> None:
        pass

    def exists(self, name: str = "") -> bool:
        return (self.path / name).exists()

    def files(self) -> dict[str, FileInfo]:
        paths = filter(Path.is_file, sorted(self.path.rglob("*")))
        return {str(path.relative_to(self.path)): FileInfo(path.stat().st_size) for path in paths}

    def list(self, pattern: str) -> list[str]:
        return sorted(str(path.relative_to(self.path)) for path in self.path.glob(pattern))

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size

    def open(self, name: str) -> BinaryIO:
        return (self.path / name).open("rb")

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def read_into(self, ranges: Iterable[Range]) -> None:
        for name, in_file in by_file(ranges).items():
            with self.open(name) as file:
                for _, start, target in in_file:
                    file.seek(start)
                    if cast(io.BufferedReader, file).readinto(target) != len(target):
                        raise EOFError(f"{self.path / name} is too short")

    def make_folder(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with (self.path / name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())

    def write(self, name: str, data: bytes) -> None:
        (self.path / name).write_bytes(data)

    def commit(self, name: str, data: bytes, guard: Guard) -> None:
        guard()
        with self.create(name) as file:
            file.write(data)
        self._sync_names()  # or a power failure could lose the new directory entries

    def update(self, name: str, change: Callable[[bytes | None], bytes]) -> None:
        self.overwrite(name, change(self.read(name) if self.exists(name) else None))

    def abort_uploads(self, names: Sequence[str], guard: Guard) -> None:
        guard()

    def overwrite(self, name: str, data: bytes) -> None:
        """Write a file of fixed size in place, which succeeds even on a full disk if it exists."""
        # No O_TRUNC: truncating would free the file's block, and a full disk may not give it back.
        with open(os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(data)

    def open_log(self, name: str) -> Log:
        return FileLog(self.path / name)

    def _sync_names(self) -> None:
        for folder in (self.path, self.path.parent):
            with contextlib.suppress(OSError):  # not every file system can fsync a directory
                descriptor = os.open(folder, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def remove_all(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def local_path(self, name: str = "") -> Path:
        return self.path / name


class FileLog(Log):
    """A `Log` in a local file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab+", buffering=0)

    def size(self) -> int:
        return self._file.seek(0, os.SEEK_END)

    def append(self, data: bytes) -> None:
        while data:  # a full disk accepts a partial write, and raises only on the next
            data = data[self._file.write(data) :]

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def sync(self) -> None:
        os.fsync(self._file.fileno())
