"""Rank 0's account of the run: metrics.jsonl, the log and the trackers."""

import math
import time

from deepspeed_trainer.checkpoint.run_directory import Identity, RunFolder
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.metrics.histograms import Histogram
from deepspeed_trainer.metrics.history import History, Line
from deepspeed_trainer.metrics.trackers import Trackers
from deepspeed_trainer.training.budget import Budget, Position
from dsjob_runtime.rank import records

_LOG_SECONDS = 5


class Journal:
    def __init__(
        self, config: Train, run: Identity, folder: RunFolder, budget: Budget, start: Position
    ) -> None:
        self.history = History(folder.metrics, start.step)
        self._trackers = Trackers(config.logging, run, folder.path, start.step)
        self._every, self._tracked = budget.length(config.logging.every), start
        self._printed = -math.inf
        redone = f"{self.history.forgotten} step(s) are done again"
        if start.step:
            lost = f"; {redone}" if self.history.forgotten else ""
            records.send(records.Notice("Resumed", f"Resumed from step {start.step}{lost}."))
        elif self.history.forgotten:
            message = f"Starting from step 0, as no checkpoint had been saved yet: {redone}."
            records.send(records.Notice("StartedOver", message, warning=True))

    def add(self, line: Line, at: Position, histograms: dict[str, Histogram], last: bool) -> None:
        self.history.add(line)
        notable = last or "validation" in line
        if notable or histograms or self._every.is_due(self._tracked, at):
            self._tracked = at
            self._trackers.log(at.step, _scalars(line), histograms)
        if notable or time.monotonic() - self._printed > _LOG_SECONDS:
            self._printed = time.monotonic()
            print(_in_words(line))

    def close(self, failed: bool) -> None:
        self._trackers.close(failed)


def _scalars(line: Line) -> dict[str, float]:
    sections = {"train": line, "validation": line.get("validation", {})}
    return {
        f"{section}/{name}": value
        for section, values in (sections | {"memory": line.get("memoryBytes", {})}).items()
        for name, value in values.items()
        if isinstance(value, int | float) and name != "step"
    }


def _in_words(line: Line) -> str:
    forms = {
        "loss": "loss {:.4f}",
        "tflops": "{:.3g} TFLOPS",
        "samplesPerSecond": "{:.1f} samples/s",
    }
    words = [form.format(line[name]) for name, form in forms.items() if line.get(name) is not None]
    words += [
        f"validation {name} {value:.4f}" for name, value in line.get("validation", {}).items()
    ]
    return "  ".join([f"step {line['step']}", *words])
