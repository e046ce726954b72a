"""One rank: its last words, and what its end means."""

import collections
import dataclasses
import re
import signal
import time
from collections.abc import Callable, Iterable

from dsjob_runtime import failures
from dsjob_runtime.agent.causes import diagnose, oom_kills
from dsjob_runtime.agent.vitals import Vitals
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.processes import Child
from dsjob_runtime.rank.records import Beat

_TAIL_LINES = 20
_TAIL_CHARACTERS = 2000
_INNER_FAULT_SECONDS = 60  # a command that outlives one by longer has got over it
_MPICH_ABORT = re.compile(r"Abort\((-?\d+)\) on node \d+ .*application called MPI_Abort")


class Tail:
    def __init__(self) -> None:
        self._lines: collections.deque[str] = collections.deque(maxlen=_TAIL_LINES)

    def extend(self, lines: Iterable[str]) -> None:
        # Python ends its account of a crash with a list so long that it would be the whole tail.
        self._lines.extend(x for x in lines if x.strip() and not x.startswith("Extension modules:"))

    @property
    def lines(self) -> list[str]:
        return list(self._lines)

    def __str__(self) -> str:
        return "\n".join(self._lines)[-_TAIL_CHARACTERS:]


@dataclasses.dataclass
class Rank:
    """Where the command starts the ranks itself, all of a worker's have that for their child, and
    the first of them speaks for it."""

    number: int
    worker: int
    on_end: Callable[["Rank", int], None]
    is_whole_worker: bool = False
    child: Child | None = None
    tail: Tail = dataclasses.field(default_factory=Tail)
    own_account: Failure | None = None  # what it said was wrong before it ended
    inner_fault: tuple[float, Failure] | None = None
    ended: bool = False
    figures: dict[str, float] = dataclasses.field(default_factory=dict)  # in place of its steps'
    phases: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    beat: Beat | None = None
    vitals: Vitals = dataclasses.field(default_factory=Vitals)
    frozen: bool = False
    earlier_oom_kills: int = dataclasses.field(default_factory=oom_kills)

    def hear(self, lines: list[str]) -> None:
        self.tail.extend(lines)
        # MPICH's MPI_Abort returns, trusting mpiexec to kill the rank. That reaches only the shim.
        if self.child and (abort := next(filter(None, map(_MPICH_ABORT.match, lines)), None)):
            self.end(int(abort[1]) & 0xFF or 1)
            self.child.signal(signal.SIGKILL)

    def end(self, status: int) -> None:
        """The first news of its end is what counts."""
        if not self.ended:
            self.ended = True
            self.on_end(self, status)

    def note_inner_fault(self, number: int, status: int) -> None:
        """What started that rank may say much more before it ends, and push out the traceback."""
        if not self._recent_inner_fault():
            self.inner_fault = time.monotonic(), self._diagnosis(number, status)

    def failure(self, status: int) -> Failure | None:
        if status == 0:
            return None
        inner = None if self.own_account else self._recent_inner_fault()
        failure = inner or self._diagnosis(None if self.is_whole_worker else self.number, status)
        return dataclasses.replace(failure, exit_code=failures.exit_code(status))

    def _recent_inner_fault(self) -> Failure | None:
        noted, failure = self.inner_fault or (0, None)
        return failure if time.monotonic() - noted < _INNER_FAULT_SECONDS else None

    def _diagnosis(self, number: int | None, status: int) -> Failure:
        who = ("The command" if number is None else f"Rank {number}") + f" on worker {self.worker}"
        oom_killed = oom_kills() > self.earlier_oom_kills
        failure = self.own_account or diagnose(who, status, self.tail.lines, oom_killed)
        return dataclasses.replace(
            failure, worker=self.worker, rank=number, log_tail=str(self.tail)
        )
