"""A run's checkpoints. One exists from the moment that its manifest is written."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.run_directory import Identity, RunFolder
from deepspeed_trainer.checkpoint.shards import Files, ShardReader, checksum
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.contracts import Engine
from deepspeed_trainer.training.state import RunState
from dsjob_runtime.rank import records

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Manifest:
    run: Identity
    state: RunState
    files: Files


_manifests = TypeAdapter(Manifest)


def read_manifest(path: Path) -> Manifest | None:
    contents = formats.read(path / MANIFEST)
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
    def __init__(
        self, folder: RunFolder, run: Identity, world: Communicator, fence: Fence, keep: int
    ) -> None:
        self._folder, self._run, self._world, self._keep = folder, run, world, keep
        self._damaged: set[Path] = set()
        self._fence = fence
        self.folder = folder.checkpoints
        self.newest: Path | None = None
        self.best_step: int | None = None  # as the newest has it

    def find(self) -> RunState | None:
        """The state in the newest whole checkpoint. The ranks share the work of checking it."""
        world = self._world
        world.once(self._remove_unfinished)
        for path in world.once(lambda: committed(self._folder)):
            manifest = world.once(lambda path=path: read_manifest(path))  # type: ignore[misc]
            problems = world.gather(damage(path, manifest, slice(world.rank, None, world.size)))
            if manifest and not any(problems):
                self.newest, self.best_step = path, manifest.state.scores.best_step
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
            engine.load(ShardReader(self.newest, self._world.rank).fill, state.updates)
        except KeyError as error:
            problem = f"holds a checkpoint of another model: it lacks {error.args[0]}"
            raise self._folder.conflict(problem) from error

    def commit(self, path: Path, state: RunState, files: Files) -> None:
        """On rank 0. What to remove is settled before the fence is checked, so that it can never be
        a later attempt's."""
        older = {other for other in self.folder.glob("step-*") if other != path}
        whole = [p for p in committed(self._folder) if p in older - self._damaged]
        self._fence.check()
        contents = _manifests.dump_python(Manifest(self._run, state, files), mode="json")
        formats.write(path / MANIFEST, contents)
        self._folder.was_saved.touch()
        self.best_step = state.scores.best_step
        for other in older - set(whole[: self._keep - 1]):
            remove(other)

    def _remove_unfinished(self) -> None:
        """So that a stale attempt has nowhere to write a manifest."""
        for path in set(self.folder.glob("step-*")) - set(committed(self._folder)):
            remove(path)


def remove(path: Path) -> None:
    (path / MANIFEST).unlink(missing_ok=True)  # first, or half of it would look damaged
    shutil.rmtree(path, ignore_errors=True)
