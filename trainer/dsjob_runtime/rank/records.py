"""What a rank tells its agent, and the call that sends it."""

import contextlib
import os
import socket
from dataclasses import dataclass, field

from dsjob_runtime.failures import Failure
from dsjob_runtime.wire import codec

SOCKET_VARIABLE = "DSJOB_RECORDS_SOCKET"
BUDGET_SPENT, NO_IMPROVEMENT = "BudgetSpent", "NoImprovement"  # a result's reasons
HOOK_OFF = "HookOff"  # a notice's reason: what the rank has told will no longer be kept true
MAX_METRICS, MAX_NAME_LENGTH = 64, 100  # of a script's own

# What a rank's time goes to. A step's own time has all but the last two.
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = "data", "forward", "backward", "optimizer", "other"
VALIDATION, CHECKPOINT = BETWEEN_STEPS = ("validation", "checkpoint")
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, *BETWEEN_STEPS)


@dataclass(frozen=True)
class Chunks:
    """Of the chunked engine, in bytes."""

    held: dict[str, int]  # by tier
    budgets: dict[str, int]
    moved: dict[str, int]  # since the last step's end, by "from-to"
    waited_seconds: float  # for those moves


@dataclass(frozen=True)
class Step:
    """One finished step. Work is this rank's share, so that a sum over ranks counts it once."""

    step: int
    seconds: float  # 0 if that is not known
    steps: int = 1  # quick ones are told together, with their seconds and their work summed
    total_steps: int | None = None
    loss: float | None = None
    validation_loss: float | None = None  # the latest
    learning_rate: float | None = None
    gradient_norm: float | None = None
    loss_scale: float | None = None
    samples: float | None = None
    tokens: float | None = None
    flops: float | None = None
    hardware_flops: float | None = None  # with padding and recomputation
    peak_flops: float | None = None  # a second, of this rank's device
    memory: dict[str, int] = field(default_factory=dict)  # bytes by kind
    device_bytes: int | None = None
    phases: dict[str, float] = field(default_factory=dict)  # seconds since the last step's end
    own_seconds: float | None = None  # of work in which it waited for no other rank
    kept_seconds: float | None = None  # in all of this job's steps that led here
    first_step: int | None = None  # a script's kept_seconds count only from here, where it began
    chunks: Chunks | None = None


@dataclass(frozen=True)
class Figures:
    """The latest values that a script gives, by name."""

    values: dict[str, float]


@dataclass(frozen=True)
class Saved:
    """No work is at risk now: a checkpoint was committed or loaded."""


@dataclass(frozen=True)
class Beat:
    """A rank enters a phase: see heartbeat.py."""

    pid: int
    step: int
    phase: str  # empty: it will say no more
    usual_seconds: float | None = None  # the longest that it has lately taken


@dataclass(frozen=True)
class Notice:
    """Something that the job's owner should know. It becomes an Event."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Result:
    steps: int
    loss: float | None = None
    tflops: float | None = None
    samples_per_second: float | None = None
    validation_loss: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Exiting:
    """The rank is about to fail, which its peers can't know yet. site/sitecustomize.py sends it."""

    code: int
    is_inner: bool = False  # a shell or another launcher started it, and may yet go on


Record = Step | Figures | Saved | Beat | Notice | Result | Failure | Exiting


def send(record: Record) -> None:
    """Tell the agent, if there is one. This never raises: watching must not break training."""
    if path := os.environ.get(SOCKET_VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.settimeout(1)
            out.sendto(
                os.environ.get("RANK", "0").encode() + b" " + codec.dumps_tagged(record), path
            )


def parse(datagram: bytes) -> tuple[int, Record]:
    rank, _, line = datagram.partition(b" ")
    return int(rank), codec.loads_tagged(Record, line)
