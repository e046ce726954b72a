"""Package a small folder of code as a Secret that the job owns."""

import base64
import io
import os
import secrets
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from deepspeed_operator.api import resource
from deepspeed_operator.api.pod import CODE_ARCHIVE
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.errors import BadInput
from deepspeed_operator.kube import Body

MAX_PACKED_BYTES = 1_000_000  # a Secret holds 1 MiB
# Checked before compressing, so that a folder of data is rejected quickly.
MAX_BYTES = 10_000_000
MAX_FILES = 5000

_IGNORE_FILES = (".gitignore", ".dsjobignore")
_ALWAYS_IGNORED = (".git", "__pycache__")
_HINT = (
    "List the files that the job does not need in .gitignore or .dsjobignore, or build an image."
)

Rules = list[tuple[Path, GitIgnoreSpec]]  # each with its folder, the outermost first


def pack(folder: Path) -> bytes:
    """Return the folder's files, except ignored ones, as a .tar.xz archive."""
    try:
        sizes = _sizes(folder.resolve())
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:xz") as archive:
            for path in sizes:
                entry = tarfile.TarInfo(path.relative_to(folder.resolve()).as_posix())
                contents, stat = path.read_bytes(), path.stat()
                entry.size, entry.mtime = len(contents), int(stat.st_mtime)
                entry.mode = 0o755 if stat.st_mode & 0o100 else 0o644
                archive.addfile(entry, io.BytesIO(contents))
                if packed.tell() > MAX_PACKED_BYTES:
                    break
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from error
    if packed.tell() > MAX_PACKED_BYTES:
        raise _too_large(folder, f"{MAX_PACKED_BYTES / 1e6:g} MB when compressed", sizes)
    return packed.getvalue()


def secret_name(job_name: str) -> str:
    """Return a random name, since the Secret of a deleted job may still exist."""
    return names.child_name(f"{job_name}-code", secrets.token_hex())


def secret(job: Job, archive: bytes) -> Body:
    """Return the manifest of the Secret that holds `archive`."""
    owner = {"apiVersion": resource.API_VERSION, "kind": resource.KIND}
    metadata = {
        "name": job.spec["code"]["secretName"],
        "labels": {names.JOB_LABEL: names.job_label(job.name)},
        "ownerReferences": [{**owner, "name": job.name, "uid": job.uid}],
    }
    data = {CODE_ARCHIVE: base64.b64encode(archive).decode()}
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata,
        "immutable": True,
        "data": data,
    }


def _sizes(folder: Path) -> dict[Path, int]:
    sizes, total = {}, 0
    for path in _files(folder, _rules_above(folder), folder):
        sizes[path] = path.stat().st_size
        total += sizes[path]
        if total > MAX_BYTES:
            raise _too_large(folder, f"{MAX_BYTES / 1e6:g} MB", sizes)
        if len(sizes) > MAX_FILES:
            raise BadInput(f"{folder} has more than {MAX_FILES:,} files. {_HINT}")
    if not sizes:
        raise BadInput(f"{folder} has no files, or only ignored ones")
    return sizes


def _files(folder: Path, outer: Rules, root: Path) -> Iterator[Path]:
    rules = outer + _rules_in(folder, *_IGNORE_FILES)
    for path in sorted(folder.iterdir()):
        if (
            path.name in _ALWAYS_IGNORED
            or _is_ignored(path, rules)
            or os.path.exists(path / "pyvenv.cfg")
        ):
            continue
        # Such a link could point at any of the user's files, which must not be uploaded by
        # accident.
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            problem = f"{path} is a link, and not to a file in {root}"
            raise BadInput(f"{problem}. Put a copy there, or list it in .dsjobignore.")
        if path.is_dir():
            yield from _files(path, rules, root)
        elif path.is_file():
            yield path


def _is_ignored(path: Path, rules: Rules) -> bool:
    """Return whether a path is ignored. As in git, the innermost matching rule decides."""
    suffix = "/" if path.is_dir() and not path.is_symlink() else ""
    for folder, patterns in reversed(rules):
        for pattern in reversed(patterns.patterns):
            if _matches(pattern, path.relative_to(folder).as_posix() + suffix):
                return bool(pattern.include)
    return False


def _matches(pattern: Any, path: str) -> bool:
    """Return whether the pattern matches the path itself, not just one of its parents.

    pathspec also matches everything in a folder, so `!data` would re-include data/x.log. Its
    regular expressions have a group only for the slash after such a folder.
    """
    found = pattern.regex.finditer(path) if pattern.regex else ()
    if pattern.pattern.rstrip().endswith("/**"):  # matches only the folder's contents
        return any(match.end() < len(path) for match in found)
    return any(not match.lastgroup or match.end() == len(path) for match in found)


def _rules_above(folder: Path) -> Rules:
    """Return the ignore rules of the enclosing git repository."""
    ancestors = [folder, *folder.parents]
    top = next((n for n, ancestor in enumerate(ancestors) if (ancestor / ".git").exists()), None)
    if top is None:
        return []
    above = [
        rule for ancestor in ancestors[top:0:-1] for rule in _rules_in(ancestor, *_IGNORE_FILES)
    ]
    return _rules_in(ancestors[top], ".git/info/exclude") + above


def _rules_in(folder: Path, *files: str) -> Rules:
    rules = []
    for file in filter(Path.is_file, map(folder.joinpath, files)):
        lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
        try:
            rules.append((folder, GitIgnoreSpec.from_lines(lines)))
        except ValueError as error:
            raise BadInput(f"{file}: {error}") from error
    return rules


def _too_large(folder: Path, limit: str, sizes: dict[Path, int]) -> BadInput:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:3]
    listed = ", ".join(f"{os.path.relpath(p, folder)} ({sizes[p] / 1e6:.1f} MB)" for p in largest)
    return BadInput(f"{folder} is more than {limit}, with {listed}. {_HINT}")
