"""A run's folder, and the rule that only the same run may continue in it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.training import stored
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

# These change when or where the work is done, not what a step computes. Data is compared by its
# contents, so it may move.
_FREE_TO_CHANGE = (
    "checkpoint.",
    "gpt.data.path",
    "gpt.sample.",
    "gpt.tokenizer",
    "microBatchSize",
    "parallel.",
    "stop.",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.cache = path / ".dsjob-cache"
        self.checkpoints = path / "checkpoints"
        self.model = path / "model"
        self.metrics = path / "metrics.jsonl"
        self.result = path / "result.json"
        self._identity = path / "run.json"

    def check_settings(self, config: Train) -> None:
        """This needs no data, so it comes before the work of preparing any."""
        if earlier := self._earlier_run():
            # Through the model, so that a setting newer than the folder compares with its default.
            changes = "; ".join(differences(Train.model_validate(earlier["train"]), config))
            if changes:
                raise self.conflict(f"holds a run with other settings: {changes}")

    def claim(self, config: Train, fingerprints: dict[str, str]) -> None:
        if not (earlier := self._earlier_run()):
            stored.write(self._identity, {"train": config.as_json(), "data": fingerprints})
            return
        for setting, digest in earlier["data"].items():
            if fingerprints.get(setting) != digest:
                raise self.conflict(
                    f"holds a run on other data: the contents of train.{setting} differ"
                )

    def conflict(self, problem: str) -> JobError:
        advice = "Nothing was changed. To start a new run, set another spec.output."
        return JobError(failures.OUTPUT_CONFLICT, f"{self.path} {problem}. {advice}")

    def _earlier_run(self) -> dict[str, Any] | None:
        """None if the folder holds no work to lose."""
        earlier = stored.read(self._identity)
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
        return earlier


def _has_contents(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def differences(earlier: Train, now: Train) -> Iterator[str]:
    before, after = dict(_flatten(earlier.as_json())), dict(_flatten(now.as_json()))
    for setting in sorted({*before, *after}):
        was, wanted = json.dumps(before.get(setting)), json.dumps(after.get(setting))
        if was != wanted and not setting.startswith(_FREE_TO_CHANGE):
            yield f"train.{setting} was {was} and is now {wanted}"


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
