"""The layout of a run directory, and the rule that only the same run may resume in it."""

import dataclasses
import hashlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.config.base import flatten
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import RUN_VERSION
from deepspeed_trainer.engines.registry import ENGINE_SECTIONS
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.storage.base import Guard, Storage
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

CHECKPOINTS = "checkpoints"
IDENTITY = "run.json"
METRICS = "metrics.jsonl"
RESULT = "result.json"
SAVED_MARKER = ".dsjob-saved"  # distinguishes lost checkpoints from none saved yet
TRACKER_FOLDERS = ("tensorboard", "wandb")

# Prefixes of the settings that may change on a resume. They affect when or where the work is done,
# not what a step computes. Each workload adds some.
_FREE_TO_CHANGE = (
    "activationCheckpointing",
    "checkpoint.",
    "compile",
    "deterministic",
    "earlyStop.",
    "export.",
    "loader.workers",
    "logging.",
    "microBatchSize",
    "offload.",
    "onDivergence.",
    "parallel.",
    "profile.",
    "stop.",
    "validation.batchSize",
    "validation.dense.",
    "validation.every.",
    *(f"{section}." for section in ENGINE_SECTIONS),
)


@dataclass(frozen=True)
class RunIdentity:
    """What identifies a run. It is stored in run.json and in each checkpoint's manifest."""

    id: str
    train: dict[str, Any]  # with every default filled in
    data: dict[str, str]  # the workload's fingerprints
    pins: dict[str, str]
    version: int = 1  # `Context.run_version`, which release 0.1 did not store


class RunDirectory:
    """A run's output: its subfolders, and its identity."""

    def __init__(self, root: Storage, scratch: Path | None = None) -> None:
        """`scratch` is this worker's own. It is needed unless `root` is a POSIX folder."""
        self.root = root
        self.cache = root.child(".dsjob-cache")
        self.checkpoints = root.child(CHECKPOINTS)
        self.frozen = root.child("frozen")
        self.reference = root.child("reference")
        self.model = root.child("model")
        self.exports = root.child("exports")
        self.profile = root.child("profile")
        # Where code that does its own I/O works.
        self.local = root
        if not root.is_posix:
            assert scratch
            key = hashlib.sha256(str(root).encode()).hexdigest()[:12]
            self.local = FolderStorage(scratch / f"run-{key}" / root.name)
        self.local_cache = self.local.child(self.cache.name)
        self.local_frozen = self.local.child(self.frozen.name)

    def fetch_frozen(self) -> None:
        """Bring `local_frozen` up to date."""
        if not self.root.is_posix:
            transfer.refresh(self.frozen, self.local_frozen.local_path())

    def abort_uploads(self, guard: Guard) -> None:
        """Abort the trainer's unfinished uploads. An older attempt can then commit nothing."""
        folders = [self.cache, self.checkpoints, self.frozen, self.reference]
        folders += [self.model, self.exports, self.profile]
        names = [IDENTITY, METRICS, RESULT, *TRACKER_FOLDERS, *(folder.name for folder in folders)]
        self.root.abort_uploads(names, guard)

    def step_export(self, step: int) -> Storage:
        return self.exports.child(f"step-{step:09d}")

    def best_export(self, step: int | None) -> Storage:
        return self.exports.child(f"best-step-{step or 0:09d}")

    def check_settings(self, config: Train) -> RunIdentity | None:
        """Return the existing run, if any. Raises JobError if its settings conflict.

        This needs no data, so it can fail before any is prepared.
        """
        if not (existing := self._existing_run()):
            return None
        # Parsed again, so that a setting newer than the run compares with its default.
        if changes := "; ".join(_changed_settings(Train.model_validate(existing.train), config)):
            raise self.conflict(f"holds a run with different settings: {changes}")
        return existing

    def claim(
        self, config: Train, fingerprints: dict[str, str], pins: dict[str, str]
    ) -> RunIdentity:
        """Write a new run's identity, or check that the existing run has the same data."""
        if not (existing := self._existing_run()):
            identity = RunIdentity(
                id=secrets.token_hex(6),
                train=config.as_json(),
                data=fingerprints,
                pins=pins,
                version=RUN_VERSION,
            )
            formats.save(self.root, IDENTITY, dataclasses.asdict(identity))
            return identity
        for setting, digest in existing.data.items():
            if fingerprints.get(setting) != digest:
                raise self.conflict(
                    f"holds a run on different data: the contents of train.{setting} differ"
                )
        return dataclasses.replace(existing, train=config.as_json(), pins=pins)

    def conflict(self, problem: str) -> JobError:
        advice = "Nothing was changed. To start a new run, set another spec.output."
        return JobError(failures.OUTPUT_CONFLICT, f"{self.root} {problem}. {advice}")

    def _existing_run(self) -> RunIdentity | None:
        """Return the stored identity, or None if the directory holds no work to lose."""
        stored = formats.load(self.root, IDENTITY)
        has_work = (
            self._has_contents(METRICS)
            or (not stored and self._has_contents(IDENTITY))
            or self.checkpoints.exists()
            or self.model.exists()
            or self.root.exists(RESULT)
        )
        if not has_work:
            return None
        if not stored:
            raise self.conflict("holds files of another program, or its run.json is damaged")
        return RunIdentity(
            id=stored["id"],
            train=stored["train"],
            data=stored["data"],
            pins=stored["pins"],
            version=stored.get("version", 1),
        )

    def _has_contents(self, name: str) -> bool:
        return self.root.exists(name) and self.root.size(name) > 0


def _changed_settings(old: Train, new: Train) -> Iterator[str]:
    """Describe each change that a resume does not allow."""
    before, after = dict(flatten(old.as_json())), dict(flatten(new.as_json()))
    free_in_workload = (f"{new.workload_name}.{name}" for name in new.workload.changeable_on_resume)
    free = (*_FREE_TO_CHANGE, *free_in_workload)
    for setting in sorted({*before, *after}):
        was, now = json.dumps(before.get(setting)), json.dumps(after.get(setting))
        if was != now and not setting.startswith(free):
            yield f"train.{setting} was {was} and is now {now}"
