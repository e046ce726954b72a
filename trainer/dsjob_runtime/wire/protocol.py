"""What the launcher and an agent say to each other.

    agent                      launcher
    Hello              ─►
                       ◄─  Prepare          an attempt begins; write a file in the output folder
    Prepared           ─►
                       ◄─  LookFor          another worker's file
    Looked             ─►
                       ◄─  Start, RunDaemon
    Output, Stepped,
    Pulse, Noted,
    RankEnded          ─►
                       ◄─  Append           to one worker: a line of the chronicle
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


@dataclass(frozen=True)
class Hello:
    worker: int
    born: int  # the generation that made this worker
    address: str
    last_attempt: int


@dataclass(frozen=True)
class Prepare:
    generation: int
    attempt: int
    marker: str


@dataclass(frozen=True)
class Prepared:
    free_port: int
    failure: Failure | None = None


@dataclass(frozen=True)
class LookFor:
    marker: str
    seconds: float


@dataclass(frozen=True)
class Looked:
    found: bool


@dataclass(frozen=True)
class Start:
    generation: int
    attempt: int
    workers: int
    first_workers: int
    position: int  # of this worker among them
    master_address: str
    master_port: int
    shared_output: bool
    by_mpi: bool  # False: start the ranks now. True: start each when its shim calls.


@dataclass(frozen=True)
class RunDaemon:
    """What mpiexec gave its remote shell. It holds no text of the user's."""

    command: str


@dataclass(frozen=True)
class Output:
    lines: list[str]


@dataclass(frozen=True)
class Stepped:
    rank: int
    step: Step
    phases: dict[str, float] = field(default_factory=dict)  # seconds since the attempt began


@dataclass(frozen=True)
class Append:
    line: dict[str, Any]


@dataclass(frozen=True)
class Pulse:
    """A rank has given a sign of life, or else has been frozen by a signal."""

    rank: int
    beat: Beat | None
    frozen: bool = False


@dataclass(frozen=True)
class DumpStacks:
    pass


@dataclass(frozen=True)
class Stack:
    rank: int
    frames: list[str]  # of its main thread, innermost first


@dataclass(frozen=True)
class Stacks:
    stacks: list[Stack]


@dataclass(frozen=True)
class Noted:
    notice: Notice | None = None
    result: Result | None = None


@dataclass(frozen=True)
class RankEnded:
    rank: int
    failure: Failure | None


@dataclass(frozen=True)
class DaemonEnded:
    failure: Failure | None


@dataclass(frozen=True)
class Leaving:
    """The agent got SIGTERM."""


@dataclass(frozen=True)
class Stop:
    seconds: float


@dataclass(frozen=True)
class Reap:
    pass


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Dismiss:
    succeeded: bool


ToAgent = Prepare | LookFor | Start | RunDaemon | Append | DumpStacks | Stop | Reap | Dismiss
ToLauncher = (
    Hello
    | Prepared
    | Looked
    | Output
    | Stepped
    | Pulse
    | Stacks
    | Noted
    | RankEnded
    | DaemonEnded
    | Leaving
    | Done
)
