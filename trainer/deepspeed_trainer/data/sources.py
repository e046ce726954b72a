"""From a path, folder, glob or URL to files."""

import contextlib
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


@dataclass(frozen=True)
class Source:
    field: str  # the setting that names it, under `train`; none for a command's argument
    name: str  # for messages
    system: Any
    path: str

    @property
    def suffix(self) -> str:
        """In lower case, and without any .gz."""
        return os.path.splitext(self.name.lower().removesuffix(".gz"))[1]

    def stamp(self) -> list[str]:
        """It changes when the contents do."""
        with self.reading():
            facts = self.system.info(self.path)
        keys = ("size", "mtime", "ETag", "etag", "LastModified", "generation")
        return [self.name, *(str(facts[key]) for key in keys if key in facts)]

    def size(self) -> int | None:
        with self.reading():
            size: int | None = self.system.size(self.path)
        return size

    def open(self) -> BinaryIO:
        file: BinaryIO = self.system.open(self.path, "rb")
        return file

    def bad(self, problem: str, place: str | None = None) -> JobError:
        return bad_data(self.field, f"{self.name}{f', {place}' if place else ''}: {problem}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with _reading(self.field, self.name):
            yield


def bad_data(field: str, problem: str) -> JobError:
    return JobError(failures.INVALID_DATA, f"spec.train.{field}: {problem}" if field else problem)


def bad_spec(field: str, problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.{field}: {problem}")


def find_parts(
    field: str, data: Any, storage: Path, suffixes: tuple[str, ...]
) -> dict[str, list[Source]]:
    """The files in a workload's `path` or `paths` under `field`, then those in its validationPath
    under that one's name."""
    paths = {f"{field}.paths[{number}]": path for number, path in enumerate(data.paths or ())}
    validation = f"{field}.validationPath"
    parts = {
        field: {f"{field}.path": data.path} if data.path else paths,
        validation: {validation: data.validation_path} if data.validation_path else {},
    }
    return {
        name: [s for f, path in given.items() for s in find_sources(f, path, storage, suffixes)]
        for name, given in parts.items()
        if given
    }


def find_one(field: str, given: str, storage: Path, suffixes: tuple[str, ...]) -> Source:
    first, *others = find_sources(field, given, storage, suffixes)
    if others:
        raise bad_data(field, f"it must be one file, but is {first.name} and {len(others)} more")
    return first


def find_sources(
    field: str, given: str, storage: Path, suffixes: tuple[str, ...], quietly: bool = False
) -> list[Source]:
    """In the order of their names. Of a folder, the files with those suffixes at any depth."""
    is_url = bool(_URL.match(given))
    shown = _without_secrets(given) if is_url else str(storage / given)
    with _reading(field, shown):
        try:
            system, path = fsspec.url_to_fs(given) if is_url else (fsspec.filesystem("file"), shown)
        except (ImportError, ValueError) as error:
            raise bad_data(field, f"can't read {shown}: {error}") from error
        if system.isfile(path):
            return [Source(field, shown, system, path)]
        if is_folder := system.isdir(path):
            found = system.find(path) if is_url else _matches(Path(path), "**")
        else:
            found = system.glob(path) if is_url else _matches(storage, given)
            found = [match for match in found if not system.isdir(match)]
        if not found and not is_folder and not glob.has_magic(given):
            system.info(path)  # it raises, with the true cause

    def source(file: str) -> Source:
        name = _without_secrets(system.unstrip_protocol(file)) if is_url else file
        return Source(field, name, system, file)

    sources = [source(file) for file in sorted(found)]
    if is_folder:
        sources = _data_files(sources, path, suffixes, quietly)
    if not sources:
        wanted = f"holds no {', '.join(suffixes)} file" if is_folder else "matches no file"
        raise bad_data(field, f"{shown} {wanted}")
    return sources


def sampled_digest(sources: Iterable[Source], probes: int = 64) -> str:
    """Of parts spread over each file. Reading all of a large one would delay every restart."""
    digest = hashlib.sha256()
    for source in sources:
        size = source.size() or 0
        with source.reading(), source.open() as file:
            for start in range(0, size, max(size // probes, _PROBE_BYTES)):
                file.seek(start)
                digest.update(file.read(_PROBE_BYTES))
        digest.update(str(size).encode())
    return digest.hexdigest()


def local_source(field: str, path: Path) -> Source:
    return Source(field, str(path), fsspec.filesystem("file"), str(path))


def _matches(root: Path, pattern: str) -> list[str]:
    matches = (root / match for match in glob.glob(pattern, root_dir=root, recursive=True))
    return [str(match) for match in matches if not match.is_dir()]


def _data_files(
    sources: list[Source], folder: str, suffixes: tuple[str, ...], quietly: bool
) -> list[Source]:
    # Tools leave hidden files, and Spark and macOS leave some that begin with an underscore.
    seen = [s for s in sources if not re.search(r"/[._]", "/" + s.path.removeprefix(folder))]
    if not quietly and (others := [s.name for s in seen if s.suffix not in suffixes]):
        message = f"Passing over {len(others)} file(s) of other kinds, such as {others[0]}."
        records.send(records.Notice("FilesPassedOver", message, warning=True))
    return [source for source in seen if source.suffix in suffixes]


def _without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)[^/@]*@|\?.*=.*", "", url)


@contextlib.contextmanager
def _reading(field: str, name: str) -> Iterator[None]:
    """A file that is absent, forbidden or broken will stay so. A network may recover."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        lasting = FileNotFoundError, PermissionError, EOFError, ValueError, zlib.error
        is_remote = bool(_URL.match(name))
        if not (is_remote or isinstance(error, (OSError, *lasting))):
            raise
        words = "No such file" if isinstance(error, FileNotFoundError) else str(error)
        cause = _without_secrets(getattr(error, "strerror", None) or words)
        will_last = type(error).__name__ in ("NoCredentialsError", "BadGzipFile")
        if is_remote and not (isinstance(error, lasting) or will_last):
            message = f"spec.train.{field}: can't read {name}: {cause}"
            raise JobError(failures.DOWNLOAD_FAILED, message) from error
        raise bad_data(field, f"can't read {name}: {cause}") from error
