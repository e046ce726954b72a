"""How a user's script tells its agent. A thread does the sending, a few times a second, so that the
script never waits for the agent and quick steps cost next to nothing."""

import atexit
import collections
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from dsjob_runtime.rank import records
from dsjob_runtime.rank.heartbeat import Heartbeat
from dsjob_runtime.rank.records import Beat, Figures, Record, Step

_PAUSE_SECONDS = 0.25
_AMOUNTS = ("steps", "seconds", "samples", "tokens", "flops", "own_seconds")


class Outbox:
    _is_sending: bool

    def __init__(self) -> None:
        self.heart = Heartbeat(self.put)
        self.declared: dict[str, Any] = {}  # what the script says of each step, by Step's field
        self.is_hooked = False  # the hook sees the steps, so the script need not tell them
        self._first_step: int | None = None
        self._kept_seconds = 0.0
        self._begin_afresh()
        os.register_at_fork(after_in_child=self._begin_afresh)

    def put(self, record: Record) -> None:
        if not self._is_sending:
            if records.SOCKET_VARIABLE not in os.environ:
                return
            self._is_sending = True
            threading.Thread(target=self._keep_sending, name="dsjob", daemon=True).start()
            atexit.register(self.flush)
        (self._beat if isinstance(record, Beat) else self._waiting).append(record)

    def put_step(self, step: int, steps: int, seconds: float, **figures: Any) -> None:
        if self._first_step is None:
            self._first_step = step - steps
        self._kept_seconds += seconds
        figures |= {name: v * steps if name in _AMOUNTS else v for name, v in self.declared.items()}
        figures |= {"first_step": self._first_step, "kept_seconds": self._kept_seconds}
        self.put(Step(step, seconds, steps=steps, **figures))

    def flush(self) -> None:
        with self._flushing:
            waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
            steps = (record for record in waiting if isinstance(record, Step))
            told = [record.values for record in waiting if isinstance(record, Figures)]
            for record in (
                *(merged(list(alike)) for _, alike in itertools.groupby(steps, _known_amounts)),
                *([Figures(dict(collections.ChainMap(*reversed(told))))] if told else ()),
                *(record for record in waiting if not isinstance(record, Step | Figures)),
                *([self._beat.pop()] if self._beat else ()),
            ):
                records.send(record)

    def _begin_afresh(self) -> None:
        self._waiting: collections.deque[Record] = collections.deque()
        self._beat: collections.deque[Record] = collections.deque(maxlen=1)
        self._flushing = threading.Lock()
        self._is_sending = False

    def _keep_sending(self) -> None:
        while True:
            self.flush()
            time.sleep(_PAUSE_SECONDS)


def merged(steps: Sequence[Step]) -> Step:
    """One record for several steps that know the same amounts."""
    phases: collections.Counter[str] = collections.Counter()
    for step in steps:
        phases.update(step.phases)
    known = _known_amounts(steps[0])
    sums: dict[str, Any] = {name: sum(getattr(step, name) for step in steps) for name in known}
    return dataclasses.replace(steps[-1], phases=dict(phases), **sums)


def _known_amounts(step: Step) -> list[str]:
    return [name for name in _AMOUNTS if getattr(step, name) is not None]


outbox = Outbox()
