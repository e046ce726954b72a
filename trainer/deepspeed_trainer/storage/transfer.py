"""Copies files between a local folder and a `Storage`, for code that does its own I/O."""

import contextlib
import hashlib
import json
import mmap
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from deepspeed_trainer.storage.base import FileInfo, Guard, Range, Storage
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

_BUFFER_BYTES = 128 << 20
DOWNLOADS = ".dsjob-downloads"
_ORIGIN = ".dsjob-origin"  # the suffix of a file beside a folder, which says what it is a copy of

Listing = Mapping[str, FileInfo]


def upload(folder: Path, target: Storage) -> None:
    """Copy all files under a local folder. They must not change meanwhile."""
    for name, info in FolderStorage(folder).files().items():
        target.child(name).parent.make_folder()
        with (folder / name).open("rb") as file, target.create(name) as copy:
            if info.size:  # unmapped once the upload lets go of it
                copy.write(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def download(source: Storage, folder: Path, files: Listing) -> None:
    """Copy those of the listed files that `folder` lacks. Each appears whole or not at all."""
    for name in files:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            problem = f"has the object {name!r}, which can't be a file in a folder. Remove it."
            raise JobError(failures.INVALID_DATA, f"{source} {problem}")
    folder.mkdir(parents=True, exist_ok=True)
    if not (missing := [name for name in files if not (folder / name).exists()]):
        return
    with tempfile.TemporaryDirectory(dir=folder.parent) as partial:
        with contextlib.suppress(FileNotFoundError, EOFError):  # the new listing then differs
            for number, name in enumerate(missing):
                _download_file(source, name, files[name].size, Path(partial, str(number)))
        if not files.items() <= source.files().items():
            raise JobError(failures.DOWNLOAD_FAILED, f"{source} changed while it was downloaded.")
        for number, name in enumerate(missing):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Path(partial, str(number)).replace(folder / name)


def clear(target: Storage, guard: Guard, marker: str = "") -> None:
    """Remove a folder, beginning with the file `marker` that says it is complete."""
    # Any request may wait out an outage, in which a later attempt writes its own files there.
    for name in sorted(target.files(), key=lambda name: name != marker):
        guard()
        target.remove(name)
    guard()
    if target.is_posix:
        target.remove_all()  # its subfolders


def url_cache(source: Storage, files: Listing, root: Path) -> Path:
    """Return the folder under `root` to download to. It is another one if any file changes."""
    key = hashlib.sha256(json.dumps([str(source), sorted(files.items())]).encode()).hexdigest()
    return root / DOWNLOADS / key[:32] / source.name


def refresh(source: Storage, folder: Path) -> None:
    """Make `folder` a copy of `source`, unless an earlier call has."""
    files = source.files()
    if _origin(folder) != [str(source), {name: list(info) for name, info in files.items()}]:
        set_origin(folder, source)
        shutil.rmtree(folder, ignore_errors=True)
        download(source, folder, files)
        set_origin(folder, source, files)


def set_origin(folder: Path, source: Storage, files: Listing | None = None) -> None:
    """Record that `folder` stands for `source`, and with `files` that it is a complete copy."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder.with_name(folder.name + _ORIGIN).write_text(json.dumps([str(source), files]))


def stored_location(path: Path) -> str:
    """Return the URL or the path that a local path stands for, which by default is itself."""
    for folder in (path, *path.parents)[:-1]:
        if origin := _origin(folder):
            return "/".join([str(origin[0]), *path.relative_to(folder).parts])
    return str(path)


@contextlib.contextmanager
def writing(target: Storage, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a local folder whose files are in `target` once the context exits."""
    if target.is_posix:
        yield target.local_path()
        return
    with _temporary(target, scratch) as folder:
        yield folder
        upload(folder, target)


@contextlib.contextmanager
def reading(source: Storage, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a local folder that has the files of `source`."""
    if isinstance(source, FolderStorage):
        yield source.path
        return
    with _temporary(source, scratch) as folder:
        download(source, folder, source.files())
        yield folder


def _download_file(source: Storage, name: str, size: int, path: Path) -> None:
    buffer = memoryview(bytearray(min(size, _BUFFER_BYTES)))
    with path.open("wb") as file:
        for start in range(0, size, _BUFFER_BYTES):
            source.read_into([Range(name, start, part := buffer[: size - start])])
            file.write(part)


def _origin(folder: Path) -> list[object] | None:
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(folder.with_name(folder.name + _ORIGIN).read_bytes()))
    return None


@contextlib.contextmanager
def _temporary(storage: Storage, scratch: Path | None) -> Iterator[Path]:
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as parent:
        (folder := Path(parent, storage.name)).mkdir()
        set_origin(folder, storage)
        yield folder
