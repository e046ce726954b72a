"""The messages that sync the workers' output folders with a URL.

Every step goes to all workers, or to the first alone, and ends before the next one begins:

    before an attempt   join, claim (first), restore
    a round             scan, freeze, settle (first), upload, commit (first), accept

If no folder changed between `scan` and `freeze`, the frozen files are those of one instant on all
workers. A checkpoint is then never stored without the shards that were written before it.
"""

from dataclasses import dataclass
from typing import Literal

from dsjob_runtime.failures import Failure

SYNCED_FOLDER = "output"  # in an agent's scratch directory
# The reasons of the Events for a round that fails during an attempt, and at its end.
NOT_SYNCED = "OutputNotSynced"
UPLOAD_FAILED = "OutputUploadFailed"

SyncStep = Literal[
    "join", "claim", "restore", "scan", "freeze", "settle", "upload", "commit", "accept"
]


@dataclass(frozen=True)
class Sync:
    """Take one step."""

    step: SyncStep
    id: int  # repeated in the reply
    writer: str  # the attempt that may write to the URL
    round: str
    seconds: float  # how long an outage to wait for


@dataclass(frozen=True)
class Synced:
    """The reply to Sync."""

    id: int = 0
    writer: str = ""  # the attempt for which this worker's folder was last restored
    changed: bool = False  # there is something to upload or remove
    busy: str | None = None  # a file that is being written, so that the round must be put off
    left_out: str | None = None  # a file that has been open for too long to wait for
    failure: Failure | None = None
