"""One rank: its last words, and what its end means."""

import collections
import dataclasses
import re
import signal
from collections.abc import Callable, Iterable

from dsjob_runtime import failures
from dsjob_runtime.agent.causes import diagnose, oom_kills
from dsjob_runtime.agent.vitals import Vitals
from dsjob_runtime.failures import Failure
from dsjob_runtime.processes import Child
from dsjob_runtime.records import Beat

_TAIL_LINES = 20
_TAIL_CHARACTERS = 2000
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
    number: int
    worker: int
    on_end: Callable[["Rank", int], None]
    child: Child | None = None
    tail: Tail = dataclasses.field(default_factory=Tail)
    own_account: Failure | None = None  # what it said was wrong before it ended
    ended: bool = False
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

    def failure(self, status: int) -> Failure | None:
        if status == 0:
            return None
        who = f"Rank {self.number} on worker {self.worker}"
        oom_killed = oom_kills() > self.earlier_oom_kills
        return dataclasses.replace(
            self.own_account or diagnose(who, status, self.tail.lines, oom_killed),
            worker=self.worker,
            rank=self.number,
            exit_code=failures.exit_code(status),
            log_tail=str(self.tail),
        )
