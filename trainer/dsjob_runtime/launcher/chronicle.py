"""The job's attempts, and a script's steps, as lines for a file in the run's folder.

The launcher has no storage, so a worker writes them. `dsjob report` reads them.
"""

import time
from collections.abc import Callable
from typing import Any

from dsjob_runtime.rank.records import Step
from dsjob_runtime.wire.report import CHRONICLE_VERSION, Progress

_SAMPLES_AN_AGE = 2000  # so the file grows with the logarithm of an attempt's time
_MOST_HELD = 100


class Chronicle:
    def __init__(self, write: Callable[[dict[str, Any]], None]) -> None:
        self._write = write
        # Until there is a step, since some scripts refuse a folder with anything in it.
        self._held: list[dict[str, Any]] | None = []
        self._attempt, self._began, self._sampled = 0, 0.0, 0.0
        self._last: tuple[int | None, dict[str, float]] = (None, {})

    def begin(self, attempt: int, ranks: int) -> None:
        self._attempt, self._began, self._last = attempt, time.monotonic(), (None, {})
        self._add("began", ranks=ranks)

    def end(self, reason: str, message: str, step: int | None) -> None:
        self._add("ended", reason=reason, message=message, step=step)

    def sample(self, progress: Progress, own: Step, phases: dict[str, float], last: bool) -> None:
        """`own` is rank 0's step, and `phases` are its seconds since the attempt began."""
        held, self._held = self._held, None
        for line in held or ():
            self._write(line)
        step, before = self._last
        pause = (self._sampled - self._began) / _SAMPLES_AN_AGE
        is_script = own.first_step is not None
        pause = pause if is_script else max(60, pause)  # metrics.jsonl has each of train's steps
        if step == progress.step or (
            time.monotonic() < self._sampled + pause and step and not last
        ):
            return
        self._sampled, self._last = time.monotonic(), (progress.step, phases)
        since = own.first_step if step is None else step
        figures = {
            "loss": progress.loss,
            "validationLoss": progress.validation_loss,
            "lr": own.learning_rate,
            "tflops": progress.tflops,
            "samplesPerSecond": progress.samples_per_second,
            "memoryBytes": own.memory,
            "steps": progress.step - (since if since and since <= progress.step else 0),
            "phases": {name: total - before.get(name, 0) for name, total in phases.items()},
        }
        self._add("stepped", step=progress.step, **(figures if is_script else {}))

    def _add(self, event: str, **fields: Any) -> None:
        line = {"formatVersion": CHRONICLE_VERSION, "time": time.time(), "event": event}
        line |= {"attempt": self._attempt, **fields}
        if self._held is None:
            self._write(line)
        else:
            self._held = [*self._held, line][-_MOST_HELD:]
