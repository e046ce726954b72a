"""A rank's heartbeats, which let the launcher distinguish a hang from slow work."""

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

# The agent and the launcher may be of another release, so these values must not change.
STARTING = "starting"
LOADING = "loading data"
TRAINING = "training"
UPDATING = "updating weights"
VALIDATING = "validating"
SAVING = "saving"
SNAPSHOTTING = "taking a snapshot"
PREPARING = "preparing"
COMPILING = "compiling"
EXPORTING = "exporting"
USER_CODE = "in the script's own code"  # outside its engine

# These wait for no other rank and may take any time, so CPU use counts as activity. In other phases
# it does not, because a rank may spin while it waits.
LOCAL_PHASES = (PREPARING, COMPILING, EXPORTING)
# A script may be doing anything outside its engine, so CPU use counts there too.
CPU_ACTIVE_PHASES = (*LOCAL_PHASES, USER_CODE)

_HISTORY_LENGTH = 50  # recent durations kept for each phase


class Heartbeat:
    """Tracks the rank's current phase and each phase's recent durations, and sends Beats."""

    def __init__(self, send: Callable[[records.Beat], None]) -> None:
        self._send = send
        self._phase = ""
        self._step = 0
        self._entered_at = 0.0
        self._usual_seconds: float | None = None
        self._durations: dict[str, collections.deque[float]] = {}

    @property
    def step(self) -> int:
        return self._step

    def beat(self, phase: str, step: int | None = None) -> None:
        """End the current phase and begin `phase`."""
        if not self._phase:
            _enable_stack_dumps()
        self._record_duration()
        self._step = self._step if step is None else step
        self._enter(phase)

    def pulse(self) -> None:
        """Send a heartbeat without changing the phase."""
        if self._phase:
            self._send(records.Beat(os.getpid(), self._step, self._phase, self._usual_seconds))

    def stop(self) -> None:
        """Stop sending heartbeats, and exempt this rank from hang detection."""
        self._send(records.Beat(os.getpid(), self._step, ""))
        self._send = lambda beat: None

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Run a nested phase.

        The outer phase is paused and not ended, since its fragments would make it look short.
        """
        outer = self._phase
        elapsed = time.monotonic() - self._entered_at
        self._enter(phase)
        yield
        self._record_duration()
        # New kernels are tuned after they are compiled, which can take as long again.
        self._enter(outer or STARTING, is_usual=phase != COMPILING)
        self._entered_at -= elapsed

    def _record_duration(self) -> None:
        if self._phase in self._durations:
            self._durations[self._phase].append(time.monotonic() - self._entered_at)
        else:  # the first occurrence includes warm-up, so it is not representative
            self._durations[self._phase] = collections.deque(maxlen=_HISTORY_LENGTH)

    def _enter(self, phase: str, is_usual: bool = True) -> None:
        self._phase = phase
        self._entered_at = time.monotonic()
        repeats = is_usual and phase not in (STARTING, *LOCAL_PHASES)
        self._usual_seconds = max(self._durations.get(phase, ()), default=None) if repeats else None
        self.pulse()


def _enable_stack_dumps() -> None:
    with contextlib.suppress(KeyError, OSError):  # the handler needs no GIL, so it works in a hang
        path = os.path.join(os.environ[STACKS_VARIABLE], os.environ.get("LOCAL_RANK", "0"))
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.register(STACKS_SIGNAL, file)


heart = Heartbeat(lambda beat: records.send(beat))
beat = heart.beat
during = heart.during
