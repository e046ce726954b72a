"""A script's step log: a line for each step, with the mean of the ranks' losses."""

import collections
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from dsjob_runtime.launcher.progress import total_rate
from dsjob_runtime.rank.records import MEASURED_LOSS, Step
from dsjob_runtime.wire.step_log import STEP_LOG_VERSION

# Every step has a line until twice this step. After that, each doubling adds this many lines.
_LINES_PER_DOUBLING = 5000
_MAX_WAITING = 10_000
_KEPT_UPDATES = 50


@dataclass
class _Waiting:
    """What is known of a step whose line is not written yet."""

    since: float
    values: dict[str, float] = field(default_factory=dict)  # rank 0's
    # By rank: the losses that the hook saw, and those that the script reported.
    measured: dict[int, float] = field(default_factory=dict)
    reported: dict[int, float] = field(default_factory=dict)
    has_rank_zero: bool = False


class StepLog:
    """Joins the ranks' values of one attempt by step, and passes the lines to `write`."""

    def __init__(
        self,
        attempt: int,
        ranks: int,
        patience: float,
        write: Callable[[dict[str, Any]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`patience` is how many seconds a step waits for a rank that lags behind rank 0."""
        self._attempt, self._ranks, self._patience = attempt, ranks, patience
        self._write, self._clock = write, clock
        self._waiting: dict[int, _Waiting] = {}
        self._updates: dict[int, collections.deque[Step]] = {}
        self._closed_loss: float | None = None
        self._newest = 0  # rank 0's step
        self._measured_step = 0
        self._script_reports_loss = False
        self._reporters = ranks  # of the loss, in the last step that had one
        self._written = {"step": -1, "custom": -1}  # the last step with a line, or with such values

    @property
    def loss(self) -> float | None:
        """The mean in the latest step for which all the ranks that report a loss have done so."""
        for step in sorted(self._waiting, reverse=True):
            if (
                step <= self._newest
                and len(losses := self._losses(self._waiting[step])) >= self._reporters
            ):
                return _mean(losses)
        return self._closed_loss

    def add_points(self, rank: int, points: Iterable[Any]) -> None:
        for step, name, value in points:
            if rank == 0 and name == MEASURED_LOSS:
                self._count(step)
            waiting = self._step(rank, step)
            if name == MEASURED_LOSS:
                waiting.measured[rank] = value
            elif name == "loss":
                waiting.reported[rank] = value
                self._script_reports_loss = True
            else:
                waiting.values[name] = value

    def add_step(self, rank: int, step: Step) -> None:
        updates = self._updates.setdefault(rank, collections.deque(maxlen=_KEPT_UPDATES))
        if updates and updates[-1].step > step.step:
            updates.clear()
            if rank == 0 and step.loss is None:
                self._begin_training(step.step)
        updates.append(step)
        if rank == 0 and step.step >= self._newest:
            self._step(rank, step.step)

    def flush(self, last: bool = False) -> None:
        """Write the steps that can get no more values. With `last`, write all."""
        if not self._waiting:
            return
        everyone = len(self._updates) == self._ranks
        slowest = min(updates[-1].step for updates in self._updates.values()) if everyone else 0
        for step, waiting in sorted(self._waiting.items()):
            is_late = self._clock() - waiting.since > self._patience
            is_over = step < self._newest and (step < slowest or is_late)
            if last or is_over or len(self._waiting) > _MAX_WAITING:
                del self._waiting[step]
                if waiting.has_rank_zero:
                    self._close(step, waiting, last)

    def _count(self, step: int) -> None:
        """Follow the hook's steps. On a GPU, the values that a script reports may be ahead."""
        if step < self._measured_step:
            self._begin_training(step)
        self._measured_step = step

    def _begin_training(self, step: int) -> None:
        """Write the last steps of a script's previous training."""
        for earlier in sorted(self._waiting):
            if earlier > step and (waiting := self._waiting.pop(earlier)).has_rank_zero:
                self._close(earlier, waiting, last=False)
        self._newest, self._written = step, dict.fromkeys(self._written, -1)

    def _step(self, rank: int, step: int) -> _Waiting:
        if rank == 0:
            self._newest = max(step, self._newest)
        if not (waiting := self._waiting.get(step)):
            waiting = self._waiting[step] = _Waiting(self._clock())
        if rank == 0 and not waiting.has_rank_zero:
            waiting.since, waiting.has_rank_zero = self._clock(), True
        return waiting

    def _losses(self, waiting: _Waiting) -> dict[int, float]:
        return waiting.reported if self._script_reports_loss else waiting.measured

    def _close(self, step: int, waiting: _Waiting, last: bool) -> None:
        values, losses = waiting.values, self._losses(waiting)
        # A rank that was killed has not sent its last losses.
        is_cut_short = last and any(
            updates[-1].step < step and not self._script_reports_loss
            for updates in self._updates.values()
        )
        loss = _mean(losses) if losses and not is_cut_short else None
        if loss is not None:
            self._closed_loss, self._reporters = loss, len(losses)
        rate, validation = values.pop("learning_rate", None), values.pop("validation_loss", None)
        if not (self._is_due(step, bool(values)) or last or validation is not None):
            return
        line = {
            "formatVersion": STEP_LOG_VERSION,
            "attempt": self._attempt,
            "step": step,
            "loss": loss,
            "lr": rate,
            **self._throughput(step),
            "validation": None if validation is None else {"loss": validation},
            "custom": values or None,
        }
        self._write({name: value for name, value in line.items() if value is not None})

    def _is_due(self, step: int, has_custom: bool) -> bool:
        stride = 1 << max(0, (step // _LINES_PER_DOUBLING).bit_length() - 1)
        kinds = ["step", "custom"] if has_custom else ["step"]
        if all(self._written[kind] // stride == step // stride for kind in kinds):
            return False
        self._written |= dict.fromkeys(kinds, step)
        return True

    def _throughput(self, step: int) -> dict[str, Any]:
        """Return the rates in each rank's first update that reached the step."""
        for updates in self._updates.values():
            while len(updates) > 1 and updates[0].step < step:
                updates.popleft()
        covering = {rank: u[0] for rank, u in self._updates.items() if u[0].step >= step}
        if not (first := covering.get(0)):
            return {}
        steps, ranks = covering.values(), self._ranks
        return {
            "seconds": first.seconds / first.steps if first.steps else None,
            "tflops": total_rate(steps, ranks, lambda each: each.flops, 1e12),
            "samplesPerSecond": total_rate(steps, ranks, lambda each: each.samples),
            "tokensPerSecond": total_rate(steps, ranks, lambda each: each.tokens),
            "memoryBytes": first.memory or None,
        }


def _mean(losses: dict[int, float]) -> float:
    """Return the mean, which does not depend on the order in which the ranks reported."""
    return sum(losses[rank] for rank in sorted(losses)) / len(losses)
