"""Runs in a pod as `python3 -c`: write files to stdout, each after a JSON line with its size.

The pod may be of an older release, so this uses only the standard library of Python 3.10,
and fsspec for a URL.
"""

import contextlib
import fnmatch
import glob
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SILENCE_SECONDS = 300  # then the client has gone, and SIGALRM ends this process
_BLOCK_BYTES = 16 << 20
_CHANGED = "the files changed while they were read. Try again"


def _write(data: bytes) -> None:
    signal.alarm(_SILENCE_SECONDS)
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def _say(**fields: object) -> None:
    _write(f"{json.dumps(fields)}\n".encode())


def _files(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from _files(child)
    elif path.is_file() or path.is_symlink():  # a broken link must be an error
        yield path


def _send(root: Path, path: Path) -> None:
    with path.open("rb") as file:
        left = os.fstat(file.fileno()).st_size
        _say(name=str(path.relative_to(root)), size=left)
        while left:
            if not (data := file.read(min(left, 1 << 20))):
                sys.exit(f"{path} shrank while it was read")
            _write(data)
            left -= len(data)


def _send_all(root: Path, patterns: list[str], live: bool) -> None:
    """Send the matching files. Unless they are `live`, it is an error if they change."""

    def listing() -> list[Path]:
        return [file for p in patterns for found in root.glob(p) for file in _files(found)]

    def versions() -> list[tuple[Path, int, int]]:
        return [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in listing()]

    for pattern in patterns:  # glob would take a directory that is forbidden for an empty one
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            (root / pattern).stat()
    before = None if live else versions()
    sent: set[Path] = set()
    while True:
        try:
            for path in [path for path in listing() if path not in sent]:
                sent.add(path)
                _send(root, path)
            break
        except FileNotFoundError:  # a newer file has replaced it
            if not live:
                raise
    if not live and versions() != before:
        sys.exit(_CHANGED)


def _objects(system: Any, root: str, patterns: list[str]) -> dict[str, Any]:
    """Return the details of each object that a pattern matches, or is under what it matches."""
    found = {}
    for pattern in patterns:  # fsspec's own glob would take a refusal for no match
        parts = pattern.split("/")
        fixed = itertools.takewhile(lambda part: not glob.has_magic(part), parts)
        for path, details in system.find("/".join([root, *fixed]), detail=True).items():
            names = path.removeprefix(f"{root}/").split("/")
            is_file = details["type"] == "file" and names[-1]
            if is_file and len(names) >= len(parts) and all(map(fnmatch.fnmatch, names, parts)):
                found[path] = details
    return found


def _send_objects(url: str, patterns: list[str], live: bool) -> None:
    """Do as `_send_all`, for a URL."""
    import fsspec

    system, root = fsspec.url_to_fs(url, use_listings_cache=False)
    sent: set[str] = set()
    before = listed = _objects(system, root, patterns)
    if "DSJOB_PLAN" in os.environ:  # a worker. Any earlier, its ranks would starve the imports.
        os.nice(19)
    while unsent := sorted(listed.keys() - sent):
        try:
            for path in unsent:
                sent.add(path)
                _send_object(system, path, path.removeprefix(f"{root}/"), listed[path]["size"])
        except FileNotFoundError:
            if not live:
                sys.exit(_CHANGED)
            listed = _objects(system, root, patterns)
    if not live and _objects(system, root, patterns) != before:
        sys.exit(_CHANGED)


def _send_object(system: Any, path: str, name: str, size: int) -> None:
    if size <= _BLOCK_BYTES:  # in one request, since it may have been replaced by a longer one
        data = system.cat_file(path)
        _say(name=name, size=len(data))
        _write(data)
        return
    _say(name=name, size=size)
    for start in range(0, size, _BLOCK_BYTES):
        end = min(start + _BLOCK_BYTES, size)
        try:
            data = system.cat_file(path, start=start, end=end)
        except FileNotFoundError:  # it is too late to leave it out
            data = b""
        if len(data) != end - start:
            sys.exit(_CHANGED)
        _write(data)


def main() -> None:
    root, patterns, live = json.loads(sys.argv[1])
    if not root.startswith("/"):
        try:
            _send_objects(root, patterns, live)
        except Exception as error:  # each store has its own
            sys.exit(" ".join(re.sub(r"\?\S*=\S*", "", str(error) or repr(error)).split()))
    else:
        os.nice(19)  # ranks may be training here
        try:
            _send_all(Path(root), patterns, live)
        except OSError as error:
            sys.exit(f"user {os.getuid()} can't read {error.filename}: {error.strerror}")
    _say(end=True)
    os.read(0, 1)  # on exit, Kubernetes would drop the output that is still on its way


if __name__ == "__main__":
    main()
