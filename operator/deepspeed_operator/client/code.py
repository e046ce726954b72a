"""A small folder of code, as a Secret that the job owns."""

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
from deepspeed_operator.client.connection import Body
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.errors import BadInput

MAX_PACKED_BYTES = 1_000_000  # a Secret holds 1 MiB
MAX_BYTES, MAX_FILES = 10_000_000, 5000  # before packing, so that a data folder is refused quickly

_IGNORE_FILES = (".gitignore", ".dsjobignore")
_NEVER = (".git", "__pycache__")
_REMEDY = "Name what the job does not need in .gitignore or .dsjobignore, or build an image."

Rules = list[tuple[Path, GitIgnoreSpec]]  # each with its folder, the outermost first


def pack(folder: Path) -> bytes:
    try:
        sizes = _sizes(folder.resolve())
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:xz") as archive:
            for path in sizes:
                entry = tarfile.TarInfo(path.relative_to(folder.resolve()).as_posix())
                contents, facts = path.read_bytes(), path.stat()
                entry.size, entry.mtime = len(contents), int(facts.st_mtime)
                entry.mode = 0o755 if facts.st_mode & 0o100 else 0o644
                archive.addfile(entry, io.BytesIO(contents))
                if packed.tell() > MAX_PACKED_BYTES:
                    break
    except OSError as error:
        raise BadInput(f"{error.filename}: {error.strerror}") from error
    if packed.tell() > MAX_PACKED_BYTES:
        raise _too_large(folder, f"{MAX_PACKED_BYTES / 1e6:g} MB when compressed", sizes)
    return packed.getvalue()


def secret_name(job_name: str) -> str:
    """A new one each time, since a deleted job's may still be there."""
    return names.child_name(f"{job_name}-code", secrets.token_hex())


def secret(job: Job, archive: bytes) -> Body:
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
        if (total := total + sizes[path]) > MAX_BYTES:
            raise _too_large(folder, f"{MAX_BYTES / 1e6:g} MB", sizes)
        if len(sizes) > MAX_FILES:
            raise BadInput(f"{folder} has more than {MAX_FILES:,} files. {_REMEDY}")
    if not sizes:
        raise BadInput(f"{folder} has no files, or only ignored ones")
    return sizes


def _files(folder: Path, outer: Rules, root: Path) -> Iterator[Path]:
    rules = outer + _rules_in(folder, *_IGNORE_FILES)
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER or _is_ignored(path, rules) or os.path.exists(path / "pyvenv.cfg"):
            continue
        # What such a link leads to may be anything of the user's, and must not leave unasked.
        if path.is_symlink() and not (path.is_file() and path.resolve().is_relative_to(root)):
            problem = f"{path} is a link, and not to a file in {root}"
            raise BadInput(f"{problem}. Put a copy there, or name it in .dsjobignore.")
        if path.is_dir():
            yield from _files(path, rules, root)
        elif path.is_file():
            yield path


def _is_ignored(path: Path, rules: Rules) -> bool:
    """As in git, the innermost file that speaks of a path decides."""
    end = "/" if path.is_dir() and not path.is_symlink() else ""
    for folder, patterns in reversed(rules):
        for pattern in reversed(patterns.patterns):
            if _matches(pattern, path.relative_to(folder).as_posix() + end):
                return bool(pattern.include)
    return False


def _matches(pattern: Any, path: str) -> bool:
    """The path itself. pathspec also matches all in a folder, so `!data` would bring back
    data/x.log. Its expressions have a group only for the slash after such a folder."""
    found = pattern.regex.finditer(path) if pattern.regex else ()
    if pattern.pattern.rstrip().endswith("/**"):  # only what is in it
        return any(match.end() < len(path) for match in found)
    return any(not match.lastgroup or match.end() == len(path) for match in found)


def _rules_above(folder: Path) -> Rules:
    """Those of the repository that it is in."""
    line = [folder, *folder.parents]
    if (top := next((n for n, each in enumerate(line) if (each / ".git").exists()), None)) is None:
        return []
    above = [rule for each in line[top:0:-1] for rule in _rules_in(each, *_IGNORE_FILES)]
    return _rules_in(line[top], ".git/info/exclude") + above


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
    return BadInput(f"{folder} is more than {limit}, with {listed}. {_REMEDY}")
