"""Read the steps and attempts from a run directory, which the job may still be writing."""

import array
import collections
import json
import math
from collections.abc import Iterator, MutableSequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deepspeed_trainer.checkpoint import formats
from deepspeed_trainer.config.base import flatten
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank.records import PHASES
from dsjob_runtime.wire.report import RUN_LOG_FILE, RUN_LOG_VERSION
from dsjob_runtime.wire.step_log import STEP_LOG_FILE, STEP_LOG_VERSION, without_repeats

Line = dict[str, Any]

PROFILES = "profile/step-*-rank-*[0-9].json"
# All that is read.
FILES = ("run.json", "result.json", "metrics.jsonl", RUN_LOG_FILE, STEP_LOG_FILE, PROFILES)

_METRICS = (
    "loss",
    "validationLoss",
    "lr",
    "tflops",
    "hardwareTflops",
    "samplesPerSecond",
    "tokensPerSecond",
)


class UnreadableRun(Exception):
    """The directory has no run that this version can read."""


@dataclass
class Series:
    """One metric's values by step."""

    steps: MutableSequence[float] = field(default_factory=lambda: array.array("d"))
    values: MutableSequence[float] = field(default_factory=lambda: array.array("d"))

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)


@dataclass
class Attempt:
    """One start of the ranks."""

    number: int
    ranks: int
    began: float
    ended: float  # or the time of its last record
    step: int | None = None
    reason: str | None = None  # None: it still runs, or its launcher was killed
    message: str = ""


@dataclass
class Run:
    """Everything that the report shows."""

    name: str
    step: int = 0
    series: dict[str, Series] = field(default_factory=lambda: collections.defaultdict(Series))
    custom: dict[str, Series] = field(default_factory=lambda: collections.defaultdict(Series))
    # The validation metrics besides the loss.
    validation: dict[str, Series] = field(default_factory=lambda: collections.defaultdict(Series))
    settings: dict[str, str] = field(default_factory=dict)
    phases: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    attempts: list[Attempt] = field(default_factory=list)
    not_finite_since: int | None = None  # the step since which the loss has been NaN or infinite
    is_script: bool = False
    is_sampled: bool = False  # a script's steps are from the run log, as release 0.1 wrote them
    best_export: str | None = None  # relative to the run directory
    unreadable: int = 0  # lines


def read_run(folder: Path) -> Run:
    try:
        identity = formats.read(folder / "run.json")
        result = formats.read(folder / "result.json") or {}
    except JobError as error:
        raise UnreadableRun(str(error)) from error
    run = Run(folder.resolve().name, is_script=not identity)
    run.settings = {
        name: str(v) for name, v in flatten((identity or {}).get("train", {}), "train.")
    }
    run.best_export = result.get("best", {}).get("model")
    samples = _read_run_log(run, folder / RUN_LOG_FILE)
    # Without the trainer's run.json, a metrics.jsonl may be the script's own.
    lines = (
        _script_lines(run, folder, samples)
        if run.is_script
        else _lines(run, folder / "metrics.jsonl")
    )
    for line in lines:
        try:
            _add_step(run, line)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            run.unreadable += 1
    if not (run.series or run.attempts):
        raise UnreadableRun(
            f"{folder} has no steps to report. The run directory is spec.output under the storage "
            f"root, by default the job's name. It gets {RUN_LOG_FILE} at the first step."
        )
    return run


def _script_lines(run: Run, folder: Path, samples: list[Line]) -> list[Line]:
    """Return the lines of the step log, after the samples of the steps from before it existed."""
    logged = []
    for line in _lines(run, folder / STEP_LOG_FILE):
        if not all(isinstance(line.get(name), int) for name in ("formatVersion", "step")):
            run.unreadable += 1
        elif line["formatVersion"] > STEP_LOG_VERSION:
            raise _newer_format(folder / STEP_LOG_FILE)
        else:
            logged.append(line)
    if not (logged := without_repeats(logged)):
        run.is_sampled = True
        return samples
    earlier = [sample for sample in samples if sample["step"] < logged[0]["step"]]
    phases = [{"step": 0, "phases": later.get("phases", {})} for later in samples[len(earlier) :]]
    return [*phases, *earlier, *logged]


def _newer_format(path: Path) -> UnreadableRun:
    return UnreadableRun(f"{path} has a newer format than this dsjob knows. Upgrade it.")


def _read_run_log(run: Run, path: Path) -> list[Line]:
    """Add the attempts to `run`, and return the sampled steps that no later attempt repeated."""
    samples: list[Line] = []
    for line in _lines(run, path):
        try:
            if line["formatVersion"] > RUN_LOG_VERSION:
                raise _newer_format(path)
            time, step = _finite(line["time"]), int(line.get("step") or 0)
            if line["event"] == "began":
                run.attempts.append(Attempt(int(line["attempt"]), int(line["ranks"]), time, time))
                run.settings["ranks"] = str(line["ranks"])
            if line["event"] == "settings":
                run.settings |= {name: str(text) for name, text in dict(line["settings"]).items()}
            if line["event"] == "stepped":
                while samples and samples[-1]["step"] > step - line.get("steps", 1):
                    samples.pop()
                samples.append(line | {"step": step})
            if run.attempts and (attempt := run.attempts[-1]).number == line["attempt"]:
                attempt.ended, attempt.step = max(time, attempt.ended), step or attempt.step
                if line["event"] == "ended":
                    attempt.reason, attempt.message = str(line["reason"]), str(line["message"])
        except (KeyError, OverflowError, TypeError, ValueError):
            run.unreadable += 1
    return samples


def _add_step(run: Run, line: Line) -> None:
    run.step = int(line["step"])
    metrics = {name: line.get(name) for name in _METRICS} | line.get("memoryBytes", {})
    metrics |= line.get("chunks", {}).get("bytes", {})
    if "validation" in line:
        metrics["validationLoss"] = line["validation"]["loss"]
    # `train` writes null for a non-finite loss. For a script, null means unknown.
    loss = metrics["loss"]
    if not (run.is_script and loss is None):
        is_finite = loss is not None and math.isfinite(float(loss))
        run.not_finite_since = None if is_finite else run.not_finite_since or run.step
    for name, raw in metrics.items():
        if raw is not None and math.isfinite(value := float(raw)):
            series = run.series[name]
            # A script's samples repeat the latest validation's loss.
            if not (name in line and name == "validationLoss" and value in series.values[-1:]):
                series.add(run.step, value)
    for name, raw in line.get("custom", {}).items():
        if math.isfinite(value := float(raw)):
            run.custom[name].add(run.step, value)
    for name, raw in line.get("validation", {}).items():
        if name != "loss" and math.isfinite(value := float(raw)):
            run.validation[name].add(run.step, value)
    for phase, seconds in line.get("phases", {}).items():
        if phase in PHASES and _finite(seconds) > 0:
            run.phases[phase] += seconds


def _lines(run: Run, path: Path) -> Iterator[Line]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for text in filter(bytes.strip, file):
            try:
                yield dict(json.loads(text))
            except (TypeError, ValueError, RecursionError):
                if text.endswith(b"\n"):  # otherwise the line is still being written
                    run.unreadable += 1


def _finite(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return float(value)
