"""A run's folder, and the rule that only the same run may continue in it."""

import dataclasses
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.config.base import leaves
from deepspeed_trainer.config.train import Train
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

# These change when or where the work is done, not what a step computes. Each workload has more.
_FREE_TO_CHANGE = (
    "activationCheckpointing",
    "checkpoint.",
    "chunks.",
    "compile",
    "deterministic",
    "earlyStop.",
    "export.",
    "loader.workers",
    "logging.",
    "microBatchSize",
    "offload.",
    "parallel.",
    "profile.",
    "stop.",
    "validation.batchSize",
    "validation.dense.",
    "validation.every.",
)


@dataclass(frozen=True)
class Identity:
    """What makes a run this one. It is in run.json, and in each checkpoint."""

    id: str
    train: dict[str, Any]  # with every default filled in
    data: dict[str, str]  # the workload's fingerprints
    pins: dict[str, str]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.cache = path / ".dsjob-cache"
        self.checkpoints = path / "checkpoints"
        self.was_saved = path / ".dsjob-saved"  # tells lost checkpoints from none yet
        self.frozen = path / "frozen"
        self.model = path / "model"
        self.exports = path / "exports"
        self.profile = path / "profile"
        self.metrics = path / "metrics.jsonl"
        self.result = path / "result.json"
        self._identity = path / "run.json"

    def check_settings(self, config: Train) -> Identity | None:
        """The run that is there. This needs no data, so it comes before preparing any."""
        if not (earlier := self._earlier_run()):
            return None
        # Through the model, so that a setting newer than the folder compares with its default.
        if changes := "; ".join(differences(Train.model_validate(earlier.train), config)):
            raise self.conflict(f"holds a run with other settings: {changes}")
        return earlier

    def claim(self, config: Train, fingerprints: dict[str, str], pins: dict[str, str]) -> Identity:
        if not (earlier := self._earlier_run()):
            identity = Identity(secrets.token_hex(6), config.as_json(), fingerprints, pins)
            formats.write(self._identity, dataclasses.asdict(identity))
            return identity
        for setting, digest in earlier.data.items():
            if fingerprints.get(setting) != digest:
                raise self.conflict(
                    f"holds a run on other data: the contents of train.{setting} differ"
                )
        return dataclasses.replace(earlier, train=config.as_json(), pins=pins)

    def conflict(self, problem: str) -> JobError:
        advice = "Nothing was changed. To start a new run, set another spec.output."
        return JobError(failures.OUTPUT_CONFLICT, f"{self.path} {problem}. {advice}")

    def _earlier_run(self) -> Identity | None:
        """None if the folder holds no work to lose."""
        earlier = formats.read(self._identity)
        stepped, foreign = (
            _has_contents(self.metrics),
            not earlier and _has_contents(self._identity),
        )
        if not (
            stepped
            or foreign
            or any(p.exists() for p in (self.checkpoints, self.model, self.result))
        ):
            return None
        if not earlier:
            raise self.conflict("holds files of another program, or its run.json is damaged")
        return Identity(*(earlier[field.name] for field in dataclasses.fields(Identity)))


def _has_contents(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def differences(earlier: Train, now: Train) -> Iterator[str]:
    before, after = dict(leaves(earlier.as_json())), dict(leaves(now.as_json()))
    free = (*_FREE_TO_CHANGE, *(f"{now.workload_name}.{s}" for s in now.workload.free_to_change))
    for setting in sorted({*before, *after}):
        was, wanted = json.dumps(before.get(setting)), json.dumps(after.get(setting))
        if was != wanted and not setting.startswith(free):
            yield f"train.{setting} was {was} and is now {wanted}"
