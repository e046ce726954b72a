"""Buffer a user script's records, and send them to the agent from a background thread.

The thread sends a few times per second, so the script never waits for the agent and fast steps cost
almost nothing.
"""

import atexit
import collections
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dsjob_runtime.rank import records
from dsjob_runtime.rank.heartbeat import Heartbeat
from dsjob_runtime.rank.records import Beat, Figures, Record, Step

_FLUSH_SECONDS = 0.25
_MAX_POINTS = 2000  # between two flushes
_POINTS_PER_RECORD = 100  # so that one fits in a datagram
_ADDITIVE_FIELDS = ("steps", "seconds", "samples", "tokens", "flops", "own_seconds")


class Outbox:
    """The records waiting to be sent. Steps are merged, and only the latest heartbeat is kept."""

    _is_sending: bool

    def __init__(self) -> None:
        self.heart = Heartbeat(self.put)
        self.declared: dict[str, Any] = {}  # values from the script, by Step's field
        self.is_hooked = False  # whether a DeepSpeed engine's steps override the script's
        self.script_counts_steps = False  # whether the script's steps override any other loop's
        self._logged_names: set[str] = set()
        self._first_step: int | None = None
        self._kept_seconds = 0.0
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def put(self, record: Record) -> None:
        """Queue a record. Outside a job this does nothing."""
        if not self._is_sending:
            if records.SOCKET_VARIABLE not in os.environ:
                return
            self._is_sending = True
            threading.Thread(target=self._send_loop, name="dsjob", daemon=True).start()
            atexit.register(self.flush)
        (self._beat if isinstance(record, Beat) else self._pending).append(record)

    def put_step(self, step: int, steps: int, seconds: float, **metrics: Any) -> None:
        """Queue a Step that covers `steps` steps. The script's declared values take precedence."""
        if self._first_step is None:
            self._first_step = step - steps
        self._kept_seconds += seconds
        metrics |= {
            name: v * steps if name in _ADDITIVE_FIELDS else v for name, v in self.declared.items()
        }
        metrics |= {"first_step": self._first_step, "kept_seconds": self._kept_seconds}
        if causes := metrics.get("unmeasured"):
            supplied = self.declared.keys() | self._logged_names
            metrics["unmeasured"] = {name: causes[name] for name in causes.keys() - supplied}
        self.put(record := Step(step, seconds, steps=steps, **metrics))
        measured = {records.MEASURED_LOSS: record.loss, "learning_rate": record.learning_rate}
        self._put_points(step, measured)

    def put_logged(self, step: int, values: dict[str, float]) -> None:
        """Queue the values that a script or its framework has logged."""
        self._logged_names.update(values)
        self.put(Figures(values))
        self._put_points(step, values)

    def put_saved(self) -> None:
        """Report a checkpoint, and send the steps before it: a resume will not repeat them."""
        self.put(records.Saved())
        self.flush()

    def count_reported_steps(self) -> None:
        """Let the steps that the script reports replace those that the hook has counted."""
        if not self.script_counts_steps:
            self.script_counts_steps, self._first_step = True, None

    def _put_points(self, step: int, values: Mapping[str, float | None]) -> None:
        is_first_rank = os.environ.get("RANK", "0") == "0"
        for name, value in values.items():
            if value is not None and (is_first_rank or name in ("loss", records.MEASURED_LOSS)):
                self._points.append((step, name, value))

    def flush(self) -> None:
        with self._flushing:
            pending = [self._pending.popleft() for _ in range(len(self._pending))]
            points = [self._points.popleft() for _ in range(len(self._points))]
            beat = self._beat.pop() if self._beat else None
            for start in range(0, len(points), _POINTS_PER_RECORD):
                records.send(records.Points(points[start : start + _POINTS_PER_RECORD]))
            steps = (record for record in pending if isinstance(record, Step))
            for _, group in itertools.groupby(steps, _additive_fields_set):
                records.send(merged(list(group)))
            reported = [record.values for record in pending if isinstance(record, Figures)]
            if reported:
                records.send(Figures(dict(collections.ChainMap(*reversed(reported)))))
            for record in pending:
                if not isinstance(record, Step | Figures):
                    records.send(record)
            if beat:
                records.send(beat)

    def _reset(self) -> None:
        self._pending: collections.deque[Record] = collections.deque()
        self._beat: collections.deque[Record] = collections.deque(maxlen=1)
        self._points: collections.deque[Any] = collections.deque(maxlen=_MAX_POINTS)
        self._flushing = threading.Lock()
        self._is_sending = False

    def _send_loop(self) -> None:
        while True:
            self.flush()
            time.sleep(_FLUSH_SECONDS)


def merged(steps: Sequence[Step]) -> Step:
    """Merge steps that have the same additive fields set into one record."""
    phases: collections.Counter[str] = collections.Counter()
    for step in steps:
        phases.update(step.phases)
    known = _additive_fields_set(steps[0])
    sums: dict[str, Any] = {name: sum(getattr(step, name) for step in steps) for name in known}
    return dataclasses.replace(steps[-1], phases=dict(phases), **sums)


def _additive_fields_set(step: Step) -> list[str]:
    return [name for name in _ADDITIVE_FIELDS if getattr(step, name) is not None]


outbox = Outbox()
