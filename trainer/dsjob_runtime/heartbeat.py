"""How a rank says what it is doing, so that the launcher can tell a hang from slow work."""

import collections
import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Iterator

from dsjob_runtime import records

STACKS_VARIABLE = "DSJOB_STACKS_FILE"
STACKS_SIGNAL = signal.SIGRTMIN + 7  # one that no script is likely to want

STARTING, LOADING, TRAINING, VALIDATING, SAVING = (
    "starting",
    "loading data",
    "training",
    "validating",
    "saving",
)
# These wait for no other rank and may take any time, so using the CPU is a sign of life in them.
# It is none in the others, where a rank may spin while it waits.
PREPARING, COMPILING, EXPORTING = SOLITARY = ("preparing", "compiling", "exporting")

_REMEMBERED = 50
_KNOWN_AFTER = 1  # times in a phase, besides the first


class _Heart:
    def __init__(self) -> None:
        self.phase, self._step, self._since = "", 0, 0.0
        self._durations: dict[str, collections.deque[float]] = {}

    def beat(self, phase: str, step: int | None = None) -> None:
        now = time.monotonic()
        if self.phase in self._durations:
            self._durations[self.phase].append(now - self._since)
        elif self.phase:  # a first time also warms things up, so it is not the usual
            self._durations[self.phase] = collections.deque(maxlen=_REMEMBERED)
        elif path := os.environ.get(STACKS_VARIABLE):
            with contextlib.suppress(OSError):  # the handler needs no GIL, so it works in a hang
                file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
                faulthandler.register(STACKS_SIGNAL, file)
        self.phase, self._step, self._since = phase, self._step if step is None else step, now
        known = self._durations.get(phase, ())
        repeats = phase not in (STARTING, *SOLITARY) and len(known) >= _KNOWN_AFTER
        records.send(records.Beat(os.getpid(), self._step, phase, max(known) if repeats else None))


_heart = _Heart()
beat = _heart.beat


@contextlib.contextmanager
def during(phase: str) -> Iterator[None]:
    before = _heart.phase
    beat(phase)
    yield
    beat(before or STARTING)
