"""The run log: a JSON line for each attempt's start and end, and for samples of its steps.

The launcher mounts no storage, so a worker writes the lines. `dsjob report` reads them.
"""

import time
from collections.abc import Callable
from typing import Any

from dsjob_runtime.rank.records import Step
from dsjob_runtime.wire.report import RUN_LOG_VERSION, Progress

# The sampling interval is the attempt's age divided by this, so the file grows logarithmically.
_INTERVAL_DIVISOR = 2000
_MAX_BUFFERED_LINES = 100


class RunLog:
    """Builds the run log's lines, and passes them to `write`."""

    def __init__(self, write: Callable[[dict[str, Any]], None]) -> None:
        self._write = write
        # Lines are buffered until the first step: some scripts reject a non-empty output directory.
        self._buffered: list[dict[str, Any]] | None = []
        self._attempt = 0
        self._started_at = self._sampled_at = 0.0
        self._last: tuple[int | None, dict[str, float]] = (None, {})

    def begin(self, attempt: int, ranks: int) -> None:
        self._attempt = attempt
        self._started_at = time.monotonic()
        self._last = (None, {})
        self._add("began", ranks=ranks)

    def end(self, reason: str, message: str, step: int | None) -> None:
        self._add("ended", reason=reason, message=message, step=step)

    def settings(self, values: dict[str, str]) -> None:
        self._add("settings", settings=values)

    def sample(
        self, progress: Progress, rank_zero: Step, phases: dict[str, float], last: bool
    ) -> None:
        """Log the current step if a sample is due, or if it is the attempt's `last`.

        `rank_zero` is rank 0's latest step, and `phases` its seconds by phase in this attempt.
        """
        buffered, self._buffered = self._buffered, None
        for line in buffered or ():
            self._write(line)
        step, previous_phases = self._last
        interval = (self._sampled_at - self._started_at) / _INTERVAL_DIVISOR
        is_script = rank_zero.first_step is not None
        if not is_script:
            interval = max(60, interval)  # metrics.jsonl already has every step of a `train` job
        too_soon = step and not last and time.monotonic() < self._sampled_at + interval
        if step == progress.step or too_soon:
            return
        self._sampled_at = time.monotonic()
        self._last = (progress.step, phases)
        since = rank_zero.first_step if step is None else step
        metrics = {
            "loss": progress.loss,
            "validationLoss": progress.validation_loss,
            "lr": rank_zero.learning_rate,
            "tflops": progress.tflops,
            "samplesPerSecond": progress.samples_per_second,
            "memoryBytes": rank_zero.memory,
            "steps": progress.step - (since if since and since <= progress.step else 0),
            "phases": {
                name: total - previous_phases.get(name, 0) for name, total in phases.items()
            },
        }
        self._add("stepped", step=progress.step, **(metrics if is_script else {}))

    def _add(self, event: str, **fields: Any) -> None:
        line = {"formatVersion": RUN_LOG_VERSION, "time": time.time(), "event": event}
        line |= {"attempt": self._attempt, **fields}
        if self._buffered is None:
            self._write(line)
        else:
            self._buffered = [*self._buffered, line][-_MAX_BUFFERED_LINES:]
