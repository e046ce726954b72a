"""Rank 0's logging: metrics.jsonl, stdout and the experiment trackers."""

import collections
import contextlib
import functools
import math
from concurrent.futures import Future, ThreadPoolExecutor

from deepspeed_trainer.budget import Budget, Position
from deepspeed_trainer.checkpoint.fence import Fence
from deepspeed_trainer.checkpoint.run_directory import RunIdentity
from deepspeed_trainer.config.monitoring import Logging
from deepspeed_trainer.env import Clock
from deepspeed_trainer.metrics.histograms import Histogram
from deepspeed_trainer.metrics.history import History, Line
from deepspeed_trainer.metrics.trackers import Trackers
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.storage.mirror import Mirror
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

MAX_UNWRITTEN_STEPS = 32  # beyond which training waits for the storage
_PRINT_INTERVAL_SECONDS = 5
_PRINTED = {
    "loss": "loss {:.4f}",
    "tflops": "{:.3g} TFLOPS",
    "samplesPerSecond": "{:.1f} samples/s",
}


class MetricsLogger:
    """Writes every step to metrics.jsonl, and some steps to stdout and the trackers.

    A thread does the writing, since shared storage can be slow. Its first error stops all further
    writes, and is raised by the next `log` or `flush`.
    """

    def __init__(
        self,
        *,
        config: Logging,
        identity: RunIdentity,
        storage: Storage,
        budget: Budget,
        start: Position,
        clock: Clock,
        mirror: Mirror | None = None,
    ) -> None:
        """`storage` is a POSIX folder. If the run is not there, `mirror` copies it to the run."""
        self._mirror = mirror
        self.history = History(storage, start.step, mirror.open_log() if mirror else None)
        self._open_trackers = functools.partial(Trackers, config, identity, storage.local_path())
        self._trackers = self._open_trackers(start.step)
        self._track_every = budget.length(config.every)
        self._tracked_at = start
        self._clock = clock
        self._printed_at = -math.inf
        self._thread = ThreadPoolExecutor(1, "metrics")
        self._writes: collections.deque[Future[None]] = collections.deque()
        _report_resume(start.step, self.history.dropped_steps)

    def log(
        self,
        line: Line,
        at: Position,
        histograms: dict[str, Histogram],
        is_last: bool,
        fence: Fence,
    ) -> None:
        """Start writing a line. The fence is checked just before it is written."""
        writes = self._writes
        while writes and (writes[0].done() or len(writes) >= MAX_UNWRITTEN_STEPS):
            writes[0].result()
            writes.popleft()
        previous = writes[-1] if writes else None
        always = is_last or "validation" in line
        is_tracked = always or histograms or self._track_every.is_due(self._tracked_at, at)

        def write() -> None:
            if previous:
                previous.result()  # raises if it failed, so that the file has no gap
            (self._mirror or fence).check()  # a mirror checks the fence before each copy
            self.history.add(line)
            if is_tracked:
                self._trackers.log(at.step, _scalars(line), histograms)

        writes.append(self._thread.submit(write))
        if is_tracked:
            self._tracked_at = at
        if always or self._clock() - self._printed_at > _PRINT_INTERVAL_SECONDS:
            self._printed_at = self._clock()
            print(_format(line))

    def flush(self) -> None:
        """Wait until every line has been appended to metrics.jsonl."""
        if self._writes:
            self._writes[-1].result()

    def rewind(self, to: Position) -> None:
        """Drop what was logged after a position, as a resume from it would."""
        self.flush()
        self.history.log.sync()
        self.history.rewind(to.step)
        self._trackers.close(failed=False)
        self._trackers, self._tracked_at = self._open_trackers(to.step), to

    def close(self, failed: bool) -> None:
        self._thread.shutdown()  # a job that fails keeps its last lines
        self._trackers.close(failed)
        if self._mirror:
            with contextlib.suppress(JobError, OSError):  # a checkpoint has synced its own lines
                self._mirror.close()


def _report_resume(step: int, dropped_steps: int) -> None:
    repeated = f"{dropped_steps} step(s) are done again"
    if step:
        suffix = f"; {repeated}" if dropped_steps else ""
        records.send(records.Notice("Resumed", f"Resumed from step {step}{suffix}."))
    elif dropped_steps:
        message = f"Starting from step 0, because no checkpoint had been saved: {repeated}."
        records.send(records.Notice("StartedOver", message, warning=True))


def _scalars(line: Line) -> dict[str, float]:
    sections = {
        "train": line.get("custom", {}) | line,
        "validation": line.get("validation", {}),
        "memory": line.get("memoryBytes", {}),
    }
    return {
        f"{section}/{name}": value
        for section, values in sections.items()
        for name, value in values.items()
        if isinstance(value, int | float) and name != "step"
    }


def _format(line: Line) -> str:
    parts = [f"step {line['step']}"]
    for name, template in _PRINTED.items():
        if line.get(name) is not None:
            parts.append(template.format(line[name]))
    for name, value in line.get("validation", {}).items():
        parts.append(f"validation {name} {value:.4f}")
    return "  ".join(parts)
