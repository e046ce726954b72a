"""Copies files between a local folder and a `Storage`, for code that does its own I/O."""

import contextlib
import mmap
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from deepspeed_trainer.storage.base import Range, Storage
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_BUFFER_BYTES = 128 << 20


def upload(folder: Path, target: Storage) -> None:
    """Copy all files under a local folder. They must not change meanwhile."""
    for name, info in FolderStorage(folder).files().items():
        target.child(name).parent.make_folder()
        with (folder / name).open("rb") as file, target.create(name) as copy:
            if info.size:  # unmapped once the upload lets go of it
                copy.write(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def download(source: Storage, folder: Path, names: Iterable[str] | None = None) -> None:
    """Copy files into a local folder: those with these relative names, or by default all."""
    files = source.files()
    for name in files if names is None else names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            problem = f"has the object {name!r}, which can't be a file in a folder. Remove it."
            raise JobError(failures.INVALID_DATA, f"{source} {problem}")
        size = files[name].size
        buffer = memoryview(bytearray(min(size, _BUFFER_BYTES)))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for start in range(0, size, _BUFFER_BYTES):
                source.read_into([Range(name, start, part := buffer[: size - start])])
                file.write(part)


@contextlib.contextmanager
def writing(target: Storage, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a local folder whose files are in `target` once the context exits."""
    if target.is_posix:
        yield target.local_path()
        return
    with _temporary(scratch, target.name) as folder:
        yield folder
        upload(folder, target)


@contextlib.contextmanager
def reading(source: Storage, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a local folder that has the files of `source`."""
    if isinstance(source, FolderStorage):
        yield source.path
        return
    with _temporary(scratch, source.name) as folder:
        download(source, folder)
        yield folder


@contextlib.contextmanager
def _temporary(scratch: Path | None, name: str) -> Iterator[Path]:
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as parent:
        (folder := Path(parent, name)).mkdir()
        yield folder
