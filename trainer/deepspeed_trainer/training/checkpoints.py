"""Checkpoints. One exists from the moment that its manifest is written, which is done last."""

import os
import secrets
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.contracts import Engine
from deepspeed_trainer.training import stored
from deepspeed_trainer.training.run_folder import RunFolder
from deepspeed_trainer.training.world import World
from dsjob_runtime import records

_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Position:
    """How far a run has come."""

    step: int = 0
    seconds: float = 0.0


@dataclass
class _Sink:
    folder: Path
    sizes: dict[str, int] = field(default_factory=dict)

    def write(self, path: Path, state: object) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
            self.sizes[str(path.relative_to(self.folder))] = file.tell()


class Checkpoints:
    def __init__(self, folder: RunFolder, engine: Engine, world: World, keep: int) -> None:
        self._folder = folder
        self._engine = engine
        self._world = world
        self._keep = keep

    def resume(self) -> Position:
        if not (found := self._world.once(self._newest)):
            return Position()
        path, position = found
        self._engine.load(path)
        return position

    def save(self, position: Position) -> None:
        if not self._world.shares_output:
            return
        # A folder of its own, so that no other attempt's files can be among these.
        name = self._world.once(lambda: f"step-{position.step:09d}-{secrets.token_hex(3)}")
        sink = _Sink(self._folder.checkpoints / name)
        self._engine.save(sink)
        sizes = {
            file: size for part in self._world.gather(sink.sizes) for file, size in part.items()
        }
        self._world.once(lambda: self._commit(sink.folder, position, sizes))

    def _commit(self, path: Path, position: Position, sizes: dict[str, int]) -> None:
        manifest = {"step": position.step, "seconds": position.seconds, "files": sizes}
        stored.write(path / _MANIFEST, {**manifest, "layout": self._engine.layout()})
        older = [other for other in self._all() if other != path]
        kept = [other for other in older if _whole_manifest(other)][: self._keep - 1]
        for other in set(older) - set(kept):
            (other / _MANIFEST).unlink(missing_ok=True)  # first, or half of it would look damaged
            shutil.rmtree(other, ignore_errors=True)

    def _all(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.checkpoints.glob("step-*-*"), reverse=True)

    def _newest(self) -> tuple[Path, Position] | None:
        damaged = False
        for path in self._all():
            if manifest := _whole_manifest(path):
                self._check_layout(manifest["layout"])
                return path, Position(manifest["step"], manifest["seconds"])
            if stored.read(path / _MANIFEST):  # else its attempt died before the commit
                damaged = True
                message = f"Passing over {path}: a file is missing or has the wrong size."
                records.send(records.Notice("DamagedCheckpoint", message, warning=True))
        if damaged or self._folder.result.exists():
            raise self._folder.conflict("holds a run, but no whole checkpoint to continue it from")
        return None

    def _check_layout(self, saved: dict[str, Any]) -> None:
        for name, wanted in self._engine.layout().items():
            if saved.get(name) != wanted:
                raise self._folder.conflict(
                    f"holds a checkpoint that can't be loaded as it is: {name} was "
                    f"{saved.get(name)} and is now {wanted}"
                )


def _whole_manifest(path: Path) -> dict[str, Any] | None:
    manifest = stored.read(path / _MANIFEST)
    whole = manifest and all(
        (path / file).is_file() and (path / file).stat().st_size == size
        for file, size in manifest["files"].items()
    )
    return manifest if whole else None
