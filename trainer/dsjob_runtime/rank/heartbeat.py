"""How a rank says what it is doing, so that the launcher can tell a hang from slow work."""

import collections
import contextlib
import faulthandler
import os
import signal
import time
from collections.abc import Callable, Iterator

from dsjob_runtime.rank import records

STACKS_VARIABLE = "DSJOB_STACKS_FOLDER"  # with a file for each LOCAL_RANK
STACKS_SIGNAL = signal.SIGRTMIN + 7  # one that no script is likely to want

STARTING, LOADING, TRAINING, UPDATING = "starting", "loading data", "training", "updating weights"
VALIDATING, SAVING = "validating", "saving"
# These wait for no other rank and may take any time, so using the CPU is a sign of life in them.
# It is none in the others, where a rank may spin while it waits.
PREPARING, COMPILING, EXPORTING = LOCAL_PHASES = ("preparing", "compiling", "exporting")
# A script is outside its engine. It may be doing anything, so the CPU counts here too.
USER_CODE = "in the script's own code"
CPU_ACTIVE_PHASES = (*LOCAL_PHASES, USER_CODE)

_REMEMBERED = 50


class Heartbeat:
    def __init__(self, send: Callable[[records.Beat], None]) -> None:
        self._send = send
        self._phase, self._step, self._since = "", 0, 0.0
        self._usual: float | None = None
        self._durations: dict[str, collections.deque[float]] = {}

    def beat(self, phase: str, step: int | None = None) -> None:
        """One phase ends, and this one begins."""
        if not self._phase:
            _allow_stack_dumps()
        self._note_duration()
        self._step = self._step if step is None else step
        self._enter(phase)

    def pulse(self) -> None:
        """A sign of life within a phase."""
        if self._phase:
            self._send(records.Beat(os.getpid(), self._step, self._phase, self._usual))

    def rest(self) -> None:
        """From now on silence means nothing."""
        self._send(records.Beat(os.getpid(), self._step, ""))
        self._send = lambda beat: None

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
        repeats = is_usual and phase not in (STARTING, *LOCAL_PHASES)
        self._usual = max(self._durations.get(phase, ()), default=None) if repeats else None
        self.pulse()


def _allow_stack_dumps() -> None:
    with contextlib.suppress(KeyError, OSError):  # the handler needs no GIL, so it works in a hang
        path = os.path.join(os.environ[STACKS_VARIABLE], os.environ.get("LOCAL_RANK", "0"))
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(STACKS_SIGNAL, file)


heart = Heartbeat(lambda beat: records.send(beat))
beat, during = heart.beat, heart.during
