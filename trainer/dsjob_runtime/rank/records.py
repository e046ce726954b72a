"""The records that a rank sends to its agent.

The rank and the agent may be of different releases, so the names of these classes and of their
fields must not change.
"""

import contextlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dsjob_runtime.failures import Failure
from dsjob_runtime.wire import codec

SOCKET_VARIABLE = "DSJOB_RECORDS_SOCKET"
BUDGET_SPENT, NO_IMPROVEMENT = "BudgetSpent", "NoImprovement"  # a result's reasons
HOOK_OFF = "HookOff"  # a notice's reason: the rank's earlier metrics are now stale
# Limits on the metrics that a script reports.
MAX_METRICS = 64
MAX_NAME_LENGTH = 100
# The name of a point for the loss that the hook saw. One that the script reports is named "loss".
MEASURED_LOSS = ""

# The phases that a rank's time is divided into. A step's duration excludes the last two.
DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER = "data", "forward", "backward", "optimizer", "other"
VALIDATION, CHECKPOINT = "validation", "checkpoint"
BETWEEN_STEPS = (VALIDATION, CHECKPOINT)
PHASES = (DATA, FORWARD, BACKWARD, OPTIMIZER, OTHER, *BETWEEN_STEPS)


@dataclass(frozen=True)
class Chunks:
    """The chunked engine's memory use and transfers, in bytes."""

    held: dict[str, int]  # by tier
    budgets: dict[str, int]
    moved: dict[str, int]  # since the last step's end, by "from-to"
    waited_seconds: float  # for those moves


@dataclass(frozen=True)
class Step:
    """One finished step. Work is this rank's share, so that a sum over ranks counts it once."""

    step: int
    seconds: float  # 0 if that is not known
    steps: int = 1  # fast steps are merged, with their seconds and work summed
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
    peak_flops: float | None = None  # per second, of this rank's device
    memory: dict[str, int] = field(default_factory=dict)  # bytes by kind
    device_bytes: int | None = None
    phases: dict[str, float] = field(default_factory=dict)  # seconds since the last step's end
    own_seconds: float | None = None  # time in which it waited for no other rank
    kept_seconds: float | None = None  # total time of the job's steps that were not lost
    first_step: int | None = None  # the step from which a script's kept_seconds count
    chunks: Chunks | None = None
    unmeasured: dict[str, str] = field(default_factory=dict)  # why a script lacks each figure


@dataclass(frozen=True)
class Figures:
    """The latest metrics that a script reported, by name."""

    values: dict[str, float]


@dataclass(frozen=True)
class Points:
    """A script's values at single steps, as [step, name, value]. Unlike steps, none is merged."""

    points: list[Any]


@dataclass(frozen=True)
class Settings:
    """Some of a script's settings, as text by name."""

    values: dict[str, str]


@dataclass(frozen=True)
class SavesOnStop:
    """This process saves when it gets SIGTERM, so it should get that before its parents do."""

    pid: int


@dataclass(frozen=True)
class Saved:
    """A checkpoint was committed or loaded, so a failure now would lose no work."""


@dataclass(frozen=True)
class StorageLag:
    """The age of the rank's oldest request that an object store has not yet fulfilled."""

    seconds: float


@dataclass(frozen=True)
class Beat:
    """A heartbeat with the rank's current phase. See heartbeat.py."""

    pid: int
    step: int
    phase: str  # empty if the rank has stopped sending heartbeats
    usual_seconds: float | None = None  # the phase's longest recent duration


@dataclass(frozen=True)
class Notice:
    """A message for the job's owner. The operator turns it into a Kubernetes Event."""

    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Result:
    """The summary of a finished run, for `status.result`."""

    steps: int
    loss: float | None = None
    tflops: float | None = None
    samples_per_second: float | None = None
    validation_loss: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Exiting:
    """The rank is about to fail. site/sitecustomize.py sends it before any peer can notice."""

    code: int
    is_inner: bool = False  # its parent is a shell or another launcher, which may continue


@dataclass(frozen=True)
class Miscalculated:
    """This rank computed other values when it repeated a step, which counts against its node."""

    step: int


Record = (
    Step
    | Figures
    | Points
    | Settings
    | SavesOnStop
    | Saved
    | StorageLag
    | Beat
    | Notice
    | Result
    | Failure
    | Exiting
    | Miscalculated
)


_collectors: list[list[Notice]] = []


@contextlib.contextmanager
def collect_notices() -> Iterator[list[Notice]]:
    """Put the notices that are sent in this context in a list, instead of sending them."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


def send(record: Record) -> None:
    """Send a record to the agent, if there is one. Never raises: it must not break training."""
    if _collectors and isinstance(record, Notice):
        _collectors[-1].append(record)
    elif path := os.environ.get(SOCKET_VARIABLE):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as out:
            out.settimeout(1)
            out.sendto(
                os.environ.get("RANK", "0").encode() + b" " + codec.dumps_tagged(record), path
            )


def parse(datagram: bytes) -> tuple[int, Record]:
    """Return the rank and the record in a datagram. Raises ValueError if it is unknown."""
    rank, _, line = datagram.partition(b" ")
    return int(rank), codec.loads_tagged(Record, line)
