"""The agent's view of one rank: its log tail, its state and its failure."""

import collections
import dataclasses
import re
import signal
import time
from collections.abc import Callable, Iterable

from dsjob_runtime import failures
from dsjob_runtime.agent.activity import ActivityMonitor
from dsjob_runtime.agent.diagnosis import diagnose, oom_kills
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.processes import Child
from dsjob_runtime.rank.records import Beat

_TAIL_LINES = 20
_KEPT_LINES = 200  # an error of CUDA or NCCL is followed by long stack traces
_TAIL_CHARACTERS = 2000
_INNER_FAILURE_SECONDS = 60  # a command that outlives an inner failure by longer has recovered
_MPICH_ABORT = re.compile(r"Abort\((-?\d+)\) on node \d+ .*application called MPI_Abort")


class Tail:
    """The last non-empty lines of a process's output."""

    def __init__(self) -> None:
        self._lines: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)

    def extend(self, lines: Iterable[str]) -> None:
        # faulthandler ends a crash report with a list so long that it would fill the whole tail.
        self._lines.extend(x for x in lines if x.strip() and not x.startswith("Extension modules:"))

    @property
    def lines(self) -> list[str]:
        return list(self._lines)[-_TAIL_LINES:]

    @property
    def earlier_lines(self) -> list[str]:
        return list(self._lines)[:-_TAIL_LINES]

    def __str__(self) -> str:
        return "\n".join(self.lines)[-_TAIL_CHARACTERS:]


@dataclasses.dataclass
class Rank:
    """The state of one rank in the current attempt.

    If the command launches the ranks itself, all of a worker's ranks share that process as `child`,
    and the first rank holds its output and failure.
    """

    number: int
    worker: int
    on_end: Callable[["Rank", int], None]
    is_per_worker: bool = False
    gpu: str = ""
    child: Child | None = None
    tail: Tail = dataclasses.field(default_factory=Tail)
    reported_failure: Failure | None = None  # the failure that it reported before it exited
    inner_failure: tuple[float, Failure] | None = None  # time and failure of a nested process
    saver: tuple[int, int | None] | None = None  # the PID and start time of a process that saves
    ended: bool = False
    # override the steps' values
    reported_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    phases: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    beat: Beat | None = None
    activity: ActivityMonitor = dataclasses.field(default_factory=ActivityMonitor)
    frozen: bool = False
    earlier_oom_kills: int = dataclasses.field(default_factory=oom_kills)

    def on_output(self, lines: list[str]) -> None:
        """Keep the rank's output, and kill the rank if it called MPI_Abort."""
        self.tail.extend(lines)
        # MPICH's MPI_Abort returns and relies on mpiexec to kill the rank, but mpiexec only reaches
        # the shim.
        abort = next(filter(None, map(_MPICH_ABORT.match, lines)), None)
        if self.child and abort:
            self.end(int(abort[1]) & 0xFF or 1)
            self.child.signal(signal.SIGKILL)

    def end(self, status: int) -> None:
        """Mark the rank as ended. Only the first call has an effect."""
        if not self.ended:
            self.ended = True
            self.on_end(self, status)

    def record_inner_failure(self, number: int, status: int) -> None:
        """Diagnose the failure of a rank that a shell or another launcher started.

        This can't wait for the parent's exit: its output may push the traceback out of the tail.
        """
        if not self._recent_inner_failure():
            self.inner_failure = time.monotonic(), self._diagnose(number, status)

    def failure(self, status: int) -> Failure | None:
        """Return the failure for an exit status, or None for success."""
        if status == 0:
            return None
        inner = None if self.reported_failure else self._recent_inner_failure()
        failure = inner or self._diagnose(None if self.is_per_worker else self.number, status)
        return dataclasses.replace(failure, exit_code=failures.exit_code(status))

    def _recent_inner_failure(self) -> Failure | None:
        recorded_at, failure = self.inner_failure or (0, None)
        return failure if time.monotonic() - recorded_at < _INNER_FAILURE_SECONDS else None

    def _diagnose(self, number: int | None, status: int) -> Failure:
        who = ("The command" if number is None else f"Rank {number}") + f" on worker {self.worker}"
        oom_killed = oom_kills() > self.earlier_oom_kills
        failure = self.reported_failure or diagnose(
            who, status, self.tail.lines, oom_killed, self.tail.earlier_lines
        )
        if failure.symptom and self.gpu and not self.is_per_worker:
            message = failure.message.replace(who, f"{who} ({self.gpu})", 1)
            failure = dataclasses.replace(failure, message=message)
        return dataclasses.replace(
            failure, worker=self.worker, rank=number, log_tail=str(self.tail)
        )
