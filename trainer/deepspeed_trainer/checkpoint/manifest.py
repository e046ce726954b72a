"""A checkpoint's manifest.json, which commits it and lists what its files hold."""

import dataclasses
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic import TypeAdapter

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.index import ShardIndex
from deepspeed_trainer.checkpoint.run_directory import RunIdentity
from deepspeed_trainer.checkpoint.shards import Files, WrittenFiles, checksum
from deepspeed_trainer.checkpoint.state import RunState
from deepspeed_trainer.storage.base import Guard, Storage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

MANIFEST = "manifest.json"
_VERSION = 2  # format 1 has no index and no tags


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json."""

    run: RunIdentity
    state: RunState
    files: Files
    index: ShardIndex | None = None
    index_crc32: int | None = None
    tags: dict[str, str] = field(default_factory=dict)  # the files' ETags, in S3
    exports: list[str] = field(default_factory=list)  # to be made from these files


_ADAPTER = TypeAdapter(Manifest)


def describe(run: RunIdentity, state: RunState, parts: Iterable[WrittenFiles]) -> Manifest:
    """Return the manifest for what all ranks have written."""
    files, contents = WrittenFiles({}, {})
    for part in parts:
        files |= part.files
        contents |= part.contents
    index = ShardIndex.build(contents)
    return Manifest(run=run, state=state, files=files, index=index, index_crc32=_crc32(index))


def write_manifest(checkpoint: Storage, manifest: Manifest, guard: Guard) -> None:
    """Commit a checkpoint, unless `guard` raises."""
    if not checkpoint.is_posix:  # there, writing succeeds even if the folder was removed
        stored = checkpoint.files()
        if missing := manifest.files.keys() - stored.keys():
            guard()
            message = f"{checkpoint}/{min(missing)} was written, but the store does not list it."
            raise JobError(failures.STORAGE_UNAVAILABLE, message)
        if checkpoint.verifies_writes:
            tags = {name: info.tag for name, info in stored.items() if info.tag}
            manifest = dataclasses.replace(manifest, tags=tags)
    contents = _ADAPTER.dump_python(manifest, mode="json")
    formats.save(checkpoint, MANIFEST, contents, guard, version=_VERSION, indent=None)


def read_manifest(checkpoint: Storage) -> Manifest | None:
    """Return a checkpoint's manifest, or None if it is missing or damaged."""
    if not (contents := formats.load(checkpoint, MANIFEST, newest=_VERSION)):
        return None
    try:
        manifest = _ADAPTER.validate_python(contents)
    except ValueError:
        return None
    return None if manifest.index and _crc32(manifest.index) != manifest.index_crc32 else manifest


def unverified_files(checkpoint: Storage, manifest: Manifest) -> Files:
    """Return the files that must be read to be trusted.

    S3 checks what it receives and stores, so an object with its original size and tag is intact.
    """
    stored = checkpoint.files() if manifest.tags else {}
    return {
        name: expected
        for name, expected in manifest.files.items()
        if stored.get(name) != (expected["bytes"], manifest.tags.get(name, ""))
    }


def find_damage(checkpoint: Storage, files: Files, rank: int = 0, ranks: int = 1) -> str | None:
    """Describe what is wrong with this rank's share of the files, if anything is."""
    for name, expected in list(files.items())[rank::ranks]:
        try:
            if checkpoint.size(name) != expected["bytes"]:
                return f"{name} has the wrong size"
            if checksum(checkpoint, name) != expected["crc32"]:
                return f"{name} has the wrong checksum"
        except FileNotFoundError:
            return f"{name} is missing"
    return None


def remove_checkpoint(checkpoint: Storage) -> None:
    checkpoint.remove(MANIFEST)  # first, or a partly removed checkpoint would look damaged
    checkpoint.remove_all()


def _crc32(index: ShardIndex) -> int:
    return zlib.crc32(json.dumps([index.files, index.tensors]).encode())
