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


class _Heart:
    def __init__(self) -> None:
        self._phase, self._step, self._since = "", 0, 0.0
        self._durations: dict[str, collections.deque[float]] = {}

    def beat(self, phase: str, step: int | None = None) -> None:
        """One phase ends, and this one begins."""
        if not self._phase:
            _allow_stack_dumps()
        self._note_duration()
        self._step = self._step if step is None else step
        self._enter(phase)

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """The phase under way is paused, not ended: its parts would make it look short."""
        outer, elapsed = self._phase, time.monotonic() - self._since
        self._enter(phase)
        yield
        self._note_duration()
        # New kernels are tuned after they are compiled, which can take as long again.
        self._enter(outer or STARTING, is_usual=phase != COMPILING)
        self._since -= elapsed

    def _note_duration(self) -> None:
        if self._phase in self._durations:
            self._durations[self._phase].append(time.monotonic() - self._since)
        else:  # a first time also warms things up, so it is not the usual
            self._durations[self._phase] = collections.deque(maxlen=_REMEMBERED)

    def _enter(self, phase: str, is_usual: bool = True) -> None:
        self._phase, self._since = phase, time.monotonic()
        repeats = is_usual and phase not in (STARTING, *SOLITARY)
        usual = max(self._durations.get(phase, ()), default=None) if repeats else None
        records.send(records.Beat(os.getpid(), self._step, phase, usual))


def _allow_stack_dumps() -> None:
    with contextlib.suppress(KeyError, OSError):  # the handler needs no GIL, so it works in a hang
        file = os.open(os.environ[STACKS_VARIABLE], os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(STACKS_SIGNAL, file)


_heart = _Heart()
beat, during = _heart.beat, _heart.during
