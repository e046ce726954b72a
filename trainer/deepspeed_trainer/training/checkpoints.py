"""Checkpoints. One exists from the moment that its manifest is written, which is done last."""

import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from deepspeed_trainer.contracts import Engine
from deepspeed_trainer.training import stored
from deepspeed_trainer.training.pieces import SavedPieces, checksum, write_pieces
from deepspeed_trainer.training.run_folder import Identity, RunFolder
from deepspeed_trainer.training.state import RunState
from deepspeed_trainer.training.world import World
from dsjob_runtime import records
from dsjob_runtime.failures import JobError

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    run: Identity
    state: RunState
    files: dict[str, dict[str, int]]


_manifests = TypeAdapter(Manifest)


def read_manifest(path: Path) -> Manifest | None:
    contents = stored.read(path / MANIFEST)
    try:
        return _manifests.validate_python(contents) if contents else None
    except ValueError:
        return None


def damage(path: Path, manifest: Manifest | None, share: slice = slice(None)) -> str | None:
    """What is wrong with a checkpoint. Only the files in `share` are read through."""
    if not manifest:
        return f"{MANIFEST} is damaged"
    for name, facts in list(manifest.files.items())[share]:
        try:
            if (path / name).stat().st_size != facts["bytes"]:
                return f"{name} has the wrong size"
            if checksum(path / name) != facts["crc32"]:
                return f"{name} has the wrong checksum"
        except FileNotFoundError:
            return f"{name} is missing"
    return None


def committed(folder: RunFolder) -> list[Path]:
    """Newest first. A folder with no manifest is a save that was cut short."""
    return sorted(
        (file.parent for file in folder.checkpoints.glob(f"step-*/{MANIFEST}")), reverse=True
    )


class Checkpoints:
    def __init__(self, folder: RunFolder, run: Identity, world: World, keep: int) -> None:
        self._folder, self._run, self._world, self._keep = folder, run, world, keep
        self._damaged: set[Path] = set()
        self.newest: Path | None = None

    def find(self) -> RunState | None:
        """The state in the newest whole checkpoint. The ranks share the work of checking it."""
        world = self._world
        for path in world.once(lambda: committed(self._folder)):
            manifest = world.once(lambda path=path: read_manifest(path))  # type: ignore[misc]
            problems = world.gather(damage(path, manifest, slice(world.rank, None, world.size)))
            if manifest and not any(problems):
                self.newest = path
                return manifest.state
            self._damaged.add(path)
            if world.rank == 0:
                message = f"Passing over {path}: {next(filter(None, problems))}."
                records.send(records.Notice("DamagedCheckpoint", message, warning=True))
        if world.once(self._folder.was_saved.exists):
            raise self._folder.conflict("holds a run, but no whole checkpoint to continue it from")
        return None

    def load(self, engine: Engine, state: RunState) -> None:
        assert self.newest
        try:
            engine.load(SavedPieces(self.newest, self._world.rank).fill, state.updates)
        except KeyError as error:
            problem = f"holds a checkpoint of another model: it lacks {error.args[0]}"
            raise self._folder.conflict(problem) from error

    def save(self, engine: Engine, state: RunState) -> None:
        world = self._world
        if not world.shares_output:
            return
        # A folder of its own, so that no other attempt's files can be among these.
        name = world.once(lambda: f"step-{state.position.step:09d}-{secrets.token_hex(3)}")
        path = self._folder.checkpoints / name
        try:
            parts = world.each(lambda: write_pieces(engine.pieces(), path, world.rank))
            files = {file: facts for part in parts for file, facts in part.items()}
            world.once(lambda: self._commit(path, Manifest(self._run, state, files)))
        except JobError:  # the disk is full, and what was written would only keep it so
            world.once(lambda: _remove(path))
            raise
        self.newest = path
        world.once(self._prune)

    def _commit(self, path: Path, manifest: Manifest) -> None:
        contents: dict[str, Any] = _manifests.dump_python(manifest, mode="json")
        stored.write(path / MANIFEST, contents)
        self._folder.was_saved.touch()

    def _prune(self) -> None:
        older = [p for p in committed(self._folder) if p != self.newest and p not in self._damaged]
        kept = {self.newest, *older[: self._keep - 1]}
        for path in set(self._folder.checkpoints.glob("step-*")) - kept:
            _remove(path)


def _remove(path: Path) -> None:
    (path / MANIFEST).unlink(missing_ok=True)  # first, or half of it would look damaged
    shutil.rmtree(path, ignore_errors=True)
