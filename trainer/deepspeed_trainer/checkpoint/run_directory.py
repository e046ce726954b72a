"""The layout of a run directory, and the rule that only the same run may resume in it."""

import dataclasses
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.config.base import flatten
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import RUN_VERSION
from deepspeed_trainer.engines.registry import ENGINE_SECTIONS
from deepspeed_trainer.storage.base import Storage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

IDENTITY = "run.json"
METRICS = "metrics.jsonl"
RESULT = "result.json"
SAVED_MARKER = ".dsjob-saved"  # distinguishes lost checkpoints from none saved yet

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

    def __init__(self, root: Storage) -> None:
        self.root = root
        self.cache = root.child(".dsjob-cache")
        self.checkpoints = root.child("checkpoints")
        self.frozen = root.child("frozen")
        self.model = root.child("model")
        self.exports = root.child("exports")
        self.profile = root.child("profile")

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
