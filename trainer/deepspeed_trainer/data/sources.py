"""Resolve a path, folder, glob or URL to data files."""

import contextlib
import errno
import glob
import hashlib
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import fsspec

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

_URL = re.compile(r"[a-z][a-z0-9+]*(://|::)", re.IGNORECASE)
_PROBE_BYTES = 1 << 16
_VERSION_KEYS = ("mtime", "ETag", "etag", "LastModified", "generation")


@dataclass(frozen=True)
class Source:
    """One data file, local or remote."""

    field: str  # the spec field under `train` that names it; empty for a command-line argument
    name: str  # for messages
    filesystem: Any
    path: str
    encoding: str | None = None  # of a text file, if the spec sets it

    @property
    def suffix(self) -> str:
        """The file extension, in lower case and without any .gz."""
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]

    def stamp(self) -> list[str]:
        """Return metadata that changes when the contents do, for use in a cache key."""
        with self.reading():
            info = self.filesystem.info(self.path)
        stamp = [self.name, *version(info)]
        return [*stamp, self.encoding] if self.encoding else stamp

    def is_versioned(self) -> bool:
        with self.reading():
            return is_versioned(self.filesystem.info(self.path))

    def size(self) -> int | None:
        with self.reading():
            size: int | None = self.filesystem.size(self.path)
        return size

    def open(self) -> BinaryIO:
        file: BinaryIO = self.filesystem.open(self.path, "rb")
        return file

    def where(self, location: str | None) -> str:
        """Name this file and a location in it, for a message."""
        return f"{self.name}, {location}" if location else self.name

    def error(self, problem: str, location: str | None = None) -> JobError:
        """Return an InvalidData error that names this file and a location in it."""
        return bad_data(self.field, f"{self.where(location)}: {problem}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Turn I/O errors raised in the context into JobErrors that name this file."""
        with translate_errors(self.field, self.name):
            yield


def bad_data(field: str, problem: str) -> JobError:
    """Return an InvalidData error for a field under `spec.train`, or for none if it is empty."""
    return JobError(failures.INVALID_DATA, f"spec.train.{field}: {problem}" if field else problem)


def bad_spec(field: str, problem: str) -> JobError:
    """Return an InvalidSpec error for a field under `spec.train`."""
    return JobError(failures.INVALID_SPEC, f"spec.train.{field}: {problem}")


def find_splits(
    field: str, data: Any, storage: Path, suffixes: tuple[str, ...], encoding: str | None = None
) -> dict[str, list[Source]]:
    """Return a workload's training and validation files.

    The key `field` has the files of `data.path` or `data.paths`, and the key
    `{field}.validationPath` has those of `data.validation_path`. Unset ones are omitted.
    `encoding` defaults to `data.encoding`.
    """
    encoding = encoding or getattr(data, "encoding", None)
    paths = {f"{field}.paths[{number}]": path for number, path in enumerate(data.paths or ())}
    validation = f"{field}.validationPath"
    splits = {
        field: {f"{field}.path": data.path} if data.path else paths,
        validation: {validation: data.validation_path} if data.validation_path else {},
    }
    return {
        split: [
            source
            for path_field, path in split_paths.items()
            for source in find_sources(path_field, path, storage, suffixes, encoding=encoding)
        ]
        for split, split_paths in splits.items()
        if split_paths
    }


def find_one(
    field: str, location: str, storage: Path, suffixes: tuple[str, ...], encoding: str | None = None
) -> Source:
    """Like `find_sources`, but require exactly one file."""
    first, *others = find_sources(field, location, storage, suffixes, encoding=encoding)
    if others:
        raise bad_data(field, f"it must be one file, but is {first.name} and {len(others)} more")
    return first


def find_sources(
    field: str,
    location: str,
    storage: Path,
    suffixes: tuple[str, ...],
    quiet: bool = False,
    encoding: str | None = None,
) -> list[Source]:
    """Return the matching files, sorted by name.

    A folder is searched recursively for files with the given suffixes. `quiet` suppresses the
    warning about its other files.
    """
    is_url = bool(_URL.match(location))
    display_name = redact_url(location) if is_url else str(storage / location)
    with translate_errors(field, display_name):
        filesystem, path = (
            open_url(field, location) if is_url else (fsspec.filesystem("file"), display_name)
        )
        if filesystem.isfile(path):
            return [Source(field, display_name, filesystem, path, encoding)]
        if is_folder := filesystem.isdir(path):
            found = filesystem.find(path) if is_url else _glob_files(Path(path), "**")
        else:
            found = filesystem.glob(path) if is_url else _glob_files(storage, location)
            found = [match for match in found if not filesystem.isdir(match)]
        if not found and not is_folder and not glob.has_magic(location):
            filesystem.info(path)  # raises the underlying error

    def source(file: str) -> Source:
        name = redact_url(filesystem.unstrip_protocol(file)) if is_url else file
        return Source(field, name, filesystem, file, encoding)

    sources = [source(file) for file in sorted(found)]
    if is_folder:
        sources = _data_files(sources, path, suffixes, quiet)
    if not sources:
        problem = f"holds no {', '.join(suffixes)} file" if is_folder else "matches no file"
        raise bad_data(field, f"{display_name} {problem}")
    return sources


def sampled_digest(sources: Iterable[Source], probes: int = 64) -> str:
    """Hash blocks spread over each file. Reading all of a large file would delay every restart."""
    digest = hashlib.sha256()
    for source in sources:
        size = source.size() or 0
        with source.reading(), source.open() as file:
            for start in range(0, size, max(size // probes, _PROBE_BYTES)):
                file.seek(start)
                digest.update(file.read(_PROBE_BYTES))
        digest.update(str(size).encode())
    return digest.hexdigest()


def local_source(field: str, path: Path, encoding: str | None = None) -> Source:
    return Source(field, str(path), fsspec.filesystem("file"), str(path), encoding)


def _glob_files(root: Path, pattern: str) -> list[str]:
    matches = (root / match for match in glob.glob(pattern, root_dir=root, recursive=True))
    return [str(match) for match in matches if not match.is_dir()]


def _data_files(
    sources: list[Source], folder: str, suffixes: tuple[str, ...], quiet: bool
) -> list[Source]:
    # Tools leave hidden files, and Spark and macOS leave some that begin with an underscore.
    visible = [s for s in sources if not re.search(r"/[._]", "/" + s.path.removeprefix(folder))]
    if not quiet and (others := [s.name for s in visible if s.suffix not in suffixes]):
        message = f"Skipping {len(others)} file(s) of unsupported types, such as {others[0]}."
        records.send(records.Notice("FilesPassedOver", message, warning=True))
    return [source for source in visible if source.suffix in suffixes]


def open_url(field: str, url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in it."""
    try:
        filesystem, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise bad_data(field, f"can't read {redact_url(url)}: {error}") from error
    return filesystem, path


def version(info: dict[str, Any]) -> list[str]:
    """Return a file's size, and whatever else in fsspec's details changes with its contents."""
    return [str(info[key]) for key in ("size", *_VERSION_KEYS) if key in info]


def is_versioned(info: dict[str, Any]) -> bool:
    """Return whether `version` has more than the size. A web server may give nothing else."""
    return any(key in info for key in _VERSION_KEYS)


def redact_url(url: str) -> str:
    """Remove the credentials that a URL may have: a user and password, or a signed query."""
    return re.sub(r"(?<=://)[^/@]*@|\?.*=.*", "", url)


@contextlib.contextmanager
def translate_errors(field: str, name: str) -> Iterator[None]:
    """Raise InvalidData for permanent errors, and DownloadFailed for network errors.

    A missing, forbidden or corrupt file stays so, but a network may recover.
    """
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        permanent = FileNotFoundError, PermissionError, EOFError, ValueError, zlib.error
        is_remote = bool(_URL.match(name))
        is_disk_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_disk_full or not (is_remote or isinstance(error, (OSError, *permanent))):
            raise
        description = "No such file" if isinstance(error, FileNotFoundError) else str(error)
        cause = redact_url(getattr(error, "strerror", None) or description)
        is_permanent = type(error).__name__ in ("NoCredentialsError", "BadGzipFile")
        if is_remote and not (isinstance(error, permanent) or is_permanent):
            message = f"spec.train.{field}: can't read {name}: {cause}"
            raise JobError(failures.DOWNLOAD_FAILED, message) from error
        raise bad_data(field, f"can't read {name}: {cause}") from error
