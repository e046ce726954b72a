"""Why an attempt or a job failed."""

import signal
from dataclasses import dataclass

PROGRAM_ERROR = "ProgramError"
LAUNCH_ERROR = "LaunchError"
HOST_OUT_OF_MEMORY = "HostOutOfMemory"
DIVERGED = "Diverged"
LOSS_SCALE_COLLAPSED = "LossScaleCollapsed"
VALIDATION_LOSS_TOO_HIGH = "ValidationLossTooHigh"
DOWNLOAD_FAILED = "DownloadFailed"
ACCESS_DENIED = "AccessDenied"
POD_FAILED = "PodFailed"
EVICTED = "Evicted"
INVALID_SPEC = "InvalidSpec"
INVALID_DATA = "InvalidData"
OUTPUT_CONFLICT = "OutputConflict"
COMMAND_NOT_FOUND = "CommandNotFound"
UNUSABLE_IMAGE = "UnusableImage"
STORAGE_FULL = "StorageFull"
STORAGE_NOT_WRITABLE = "StorageNotWritable"
STORAGE_NOT_SHARED = "StorageNotShared"

# Trying again would end the same way.
PERMANENT = (
    ACCESS_DENIED,
    COMMAND_NOT_FOUND,
    DIVERGED,
    INVALID_DATA,
    INVALID_SPEC,
    LOSS_SCALE_COLLAPSED,
    OUTPUT_CONFLICT,
    STORAGE_FULL,
    STORAGE_NOT_SHARED,
    STORAGE_NOT_WRITABLE,
    UNUSABLE_IMAGE,
    VALIDATION_LOSS_TOO_HIGH,
)
# The cluster's doing, not the job's.
BLAMELESS = (EVICTED,)
REASONS = (
    PROGRAM_ERROR,
    LAUNCH_ERROR,
    HOST_OUT_OF_MEMORY,
    DOWNLOAD_FAILED,
    POD_FAILED,
    *BLAMELESS,
    *PERMANENT,
)


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    worker: int | None = None
    rank: int | None = None
    exit_code: int | None = None
    log_tail: str = ""


class JobError(Exception):
    """A failure with a known cause, to be shown as a sentence rather than as a traceback."""

    def __init__(self, reason: str, message: str, worker: int | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(reason, message, worker)


def exit_code(status: int) -> int:
    """A process's status (negative for a signal) as a shell or a container would give it."""
    return 128 - status if status < 0 else status


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
