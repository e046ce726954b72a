"""The messages between the launcher and an agent. Class and field names are the wire format.

    agent                      launcher
    Hello              ─►
                       ◄─  Prepare          an attempt begins; write a file in the output directory
    Prepared           ─►
                       ◄─  LookFor          another worker's file
    Looked             ─►
                       ◄─  Check, StopCheck only for a preflight
    Checked            ─►
                       ◄─  Start, RunDaemon
    Output, Updates,
    Noted, GpuFault,
    RankEnded          ─►
                       ◄─  Append           to one worker: a line of the run log or the step log
                       ◄─  MeanLoss         to the first worker, for its /metrics
                       ◄─  Logged           to one worker, at any time: the launcher's log
                       ◄─  DumpStacks       only after a hang
    Stacks             ─►
                       ◄─  Stop             only for a graceful stop: SIGTERM, then wait
    Done               ─►
                       ◄─  Reap             kill whatever is left
    Done               ─►
                       ◄─  Prepare again, or Dismiss

The channel keeps order and every attempt ends with Reap, so no message needs an attempt's number.
"""

from dataclasses import dataclass, field
from typing import Any

from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.records import Beat, Notice, Result, Step
from dsjob_runtime.wire.plan import Preflight
from dsjob_runtime.wire.report import RUN_LOG_FILE
from dsjob_runtime.wire.sync import Sync, Synced


@dataclass(frozen=True)
class Hello:
    """An agent's first message on each connection."""

    worker: int
    born: int  # the generation that created this worker
    address: str
    last_attempt: int
    node: str = ""  # empty outside a cluster
    has_run: bool = False  # it has been told to start ranks, so it has passed any preflight check


@dataclass(frozen=True)
class Prepare:
    """Begin an attempt: write the marker file."""

    generation: int
    attempt: int
    marker: str
    survivors: int = 0  # the workers that took part in the previous attempt
    is_first: bool = False  # this worker has rank 0


@dataclass(frozen=True)
class Prepared:
    """The reply to Prepare, with a port for the ranks' rendezvous."""

    free_port: int
    failure: Failure | None = None


@dataclass(frozen=True)
class LookFor:
    """Wait up to `seconds` for another worker's marker file."""

    marker: str
    seconds: float


@dataclass(frozen=True)
class LookForOutput:
    """After every rank has succeeded: look for files that they saved."""


@dataclass(frozen=True)
class Looked:
    """The reply to LookFor and LookForOutput."""

    found: bool


@dataclass(frozen=True)
class Check:
    """Run the preflight check, with the other workers of a small group."""

    preflight: Preflight
    workers: int
    position: int
    master_address: str
    master_port: int


@dataclass(frozen=True)
class StopCheck:
    """Reply to Check now: another worker of the group has failed."""


@dataclass(frozen=True)
class Checked:
    """The reply to Check. The times are those of the worker's slowest GPU."""

    # "command" (the user's), "wrong" (a result or a GPU's error), "error" or "collective"
    problem: str | None = None
    message: str = ""
    product_seconds: float | None = None
    collective_seconds: float | None = None


@dataclass(frozen=True)
class Start:
    """Start this worker's ranks."""

    generation: int
    attempt: int
    workers: int
    first_workers: int
    position: int  # this worker's index among the workers
    master_address: str
    master_port: int
    shared_output: bool
    by_mpi: bool  # True: start each rank when its shim connects. False: start them now.
    update_seconds: float = 0.5  # the least time between two Updates
    previous_step: int = 0  # the last one of the earlier attempts
    max_restarts: int = 0


@dataclass(frozen=True)
class RunDaemon:
    """Run the command that mpiexec passed to its remote shell. It contains no user input."""

    command: str


@dataclass(frozen=True)
class Output:
    """Log lines of rank 0."""

    lines: list[str]


@dataclass(frozen=True)
class Stepped:
    """A rank's latest step."""

    rank: int
    step: Step
    phases: dict[str, float] = field(default_factory=dict)  # rank 0's seconds in this attempt


@dataclass(frozen=True)
class Append:
    """Append a line to the run log or the step log."""

    line: dict[str, Any]
    file: str = RUN_LOG_FILE


@dataclass(frozen=True)
class MeanLoss:
    """The mean of a script's losses over its ranks."""

    value: float


@dataclass(frozen=True)
class RankPoints:
    """The contents of a rank's Points records."""

    rank: int
    points: list[Any]


@dataclass(frozen=True)
class Logged:
    """Consecutive lines of a launcher's or an agent's log, to be stored."""

    generation: int
    started: float  # when the process began its log
    first: int  # the number of the first line
    time: float
    lines: list[str]

    @property
    def end(self) -> int:
        return self.first + len(self.lines)

    @property
    def size(self) -> int:
        """Roughly the bytes of memory that it takes."""
        return 300 + 60 * len(self.lines) + sum(map(len, self.lines))


@dataclass(frozen=True)
class Pulse:
    """A rank is active or, if `frozen`, has been stopped by a signal."""

    rank: int
    beat: Beat | None
    frozen: bool = False


@dataclass(frozen=True)
class Updates:
    """The latest step and pulse of those of a worker's ranks that have a new one."""

    steps: list[Stepped]
    pulses: list[Pulse]
    points: list[RankPoints] = field(default_factory=list)


@dataclass(frozen=True)
class GpuFault:
    """What NVML reported of a GPU. Unless it is `fatal`, it matters only if the attempt fails."""

    message: str
    fatal: bool = True


@dataclass(frozen=True)
class RankMiscalculated:
    """A rank computed other values when it repeated a step."""

    rank: int
    step: int


@dataclass(frozen=True)
class DumpStacks:
    """Log the ranks' stack traces, and reply with Stacks."""


@dataclass(frozen=True)
class Stack:
    """One rank's stack trace."""

    rank: int
    frames: list[str]  # of its main thread, innermost first


@dataclass(frozen=True)
class Stacks:
    """The reply to DumpStacks."""

    stacks: list[Stack]


@dataclass(frozen=True)
class Noted:
    """A notice, a result or settings, forwarded from a rank."""

    notice: Notice | None = None
    result: Result | None = None
    settings: dict[str, str] | None = None


@dataclass(frozen=True)
class RankEnded:
    """A rank exited. `failure` is None if it succeeded."""

    rank: int
    failure: Failure | None


@dataclass(frozen=True)
class DaemonEnded:
    """MPI's daemon exited, or failed to start this worker's ranks."""

    failure: Failure | None


@dataclass(frozen=True)
class Leaving:
    """The agent got SIGTERM."""


@dataclass(frozen=True)
class Stop:
    """Send SIGTERM to the ranks, and wait up to `seconds` for them."""

    seconds: float


@dataclass(frozen=True)
class Reap:
    """Kill every process of the attempt."""


@dataclass(frozen=True)
class Done:
    """The reply to Stop and Reap."""


@dataclass(frozen=True)
class Dismiss:
    """The job has ended, and the agent should exit."""

    succeeded: bool


ToAgent = (
    Prepare
    | LookFor
    | LookForOutput
    | Check
    | StopCheck
    | Sync
    | Start
    | RunDaemon
    | Append
    | MeanLoss
    | Logged
    | DumpStacks
    | Stop
    | Reap
    | Dismiss
)
ToLauncher = (
    Hello
    | Prepared
    | Looked
    | Checked
    | Synced
    | Output
    | Updates
    | GpuFault
    | RankMiscalculated
    | Stacks
    | Noted
    | RankEnded
    | DaemonEnded
    | Leaving
    | Done
)
