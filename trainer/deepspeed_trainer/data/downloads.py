"""Local copies of data at a URL, for images and arrays, which are read in random order."""

import hashlib
import json
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data import sources
from deepspeed_trainer.storage.transfer import DOWNLOADS
from dsjob_runtime.wire.urls import is_url

# Both bound the memory. By itself, fsspec sets up every file at once, and starts thousands.
_FILES_PER_CALL, _CONCURRENCY = 1000, 16


def local_path(field: str, location: str, context: Context) -> Path:
    """Return the path of a file or a folder, downloading it first if `location` is a URL.

    Call this on the first rank of `context.group`. A copy is reused until any of its files changes.
    """
    if not is_url(location):
        return context.storage / location
    url = sources.redact_url(location).rstrip("/")
    name = PurePosixPath(url).name
    with sources.translate_errors(field, url):
        filesystem, path = sources.open_url(field, location)
        listing = _list(filesystem, path)
        if not listing:
            raise sources.bad_data(field, f"there is no file at or under {url}")
        files = {f"{name}{file.removeprefix(path.rstrip('/'))}": file for file in listing}
        if outside := [file for file in files if ".." in PurePosixPath(file).parts]:
            raise sources.bad_data(field, f"{outside[0]!r} can't be a file in a folder. Remove it")

    versions = [sources.version(info) for info in listing.values()]
    key = hashlib.sha256(json.dumps([url, list(files), versions]).encode()).hexdigest()[:32]
    # A web server may give only sizes, by which a later job could not tell that a file changed.
    outlives_run = context.shared_cache and all(map(sources.is_versioned, listing.values()))
    folder = (context.storage if outlives_run else context.cache) / DOWNLOADS / key
    if not folder.exists():
        print(f"Downloading {len(files):,} file(s) from {url}")
        _download(field, url, filesystem, files, folder)
    return folder / name


def _list(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
    """Return the details of a file, or of all files under a folder, sorted by their paths."""
    if filesystem.isfile(path):
        return {path: filesystem.info(path)}
    found = sorted(filesystem.find(path, detail=True).items())
    # Consoles make an empty object for each folder.
    return {file: info for file, info in found if not file.endswith("/")}


def _download(field: str, url: str, filesystem: Any, files: dict[str, str], folder: Path) -> None:
    """Make `folder` appear with all of `files`, which maps their local names to remote paths."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
        partial = Path(temporary, "files")
        remote, local = list(files.values()), [str(partial / name) for name in files]
        with sources.translate_errors(field, url):
            for start in range(0, len(files), _FILES_PER_CALL):
                part = slice(start, start + _FILES_PER_CALL)
                filesystem.get(remote[part], local[part], batch_size=_CONCURRENCY)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():  # a worker that shares the storage may have come first
                raise
