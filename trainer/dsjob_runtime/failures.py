"""Why an attempt or a job failed."""

import signal
from dataclasses import dataclass

PROGRAM_ERROR = "ProgramError"
LAUNCH_ERROR = "LaunchError"
HOST_OUT_OF_MEMORY = "HostOutOfMemory"
GPU_OUT_OF_MEMORY = "GpuOutOfMemory"
SHARED_MEMORY_FULL = "SharedMemoryFull"
HANG = "Hang"
NODE_LOST = "NodeLost"
CONNECTION_LOST = "ConnectionLost"  # only ever the reason of a restart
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
NESTED_LAUNCH = "NestedLaunch"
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
    NESTED_LAUNCH,
    OUTPUT_CONFLICT,
    STORAGE_FULL,
    STORAGE_NOT_SHARED,
    STORAGE_NOT_WRITABLE,
    UNUSABLE_IMAGE,
    VALIDATION_LOSS_TOO_HIGH,
)
# The cluster's doing, not the job's.
BLAMELESS = (EVICTED, NODE_LOST)
REASONS = (
    PROGRAM_ERROR,
    LAUNCH_ERROR,
    HOST_OUT_OF_MEMORY,
    GPU_OUT_OF_MEMORY,
    SHARED_MEMORY_FULL,
    HANG,
    DOWNLOAD_FAILED,
    POD_FAILED,
    *BLAMELESS,
    *PERMANENT,
)
RESTART_REASONS = (*REASONS, CONNECTION_LOST)

MORE_HOST_MEMORY = "Raise the workers' memory limit, or use fewer ranks or less offload on each."
MORE_GPU_MEMORY = "Use a smaller micro-batch, activation checkpointing or a higher ZeRO stage."


@dataclass(frozen=True)
class Failure:
    reason: str
    message: str
    worker: int | None = None
    rank: int | None = None
    exit_code: int | None = None
    log_tail: str = ""
    secondary: bool = False  # it failed of another rank's end, which is the real cause
    mended: bool = False  # the next attempt will do something else, and so may well succeed


class JobError(Exception):
    """A failure with a known cause, to be shown as a sentence rather than as a traceback."""

    def __init__(
        self, reason: str, message: str, worker: int | None = None, mended: bool = False
    ) -> None:
        super().__init__(message)
        self.failure = Failure(reason, message, worker, mended=mended)


def exit_code(status: int) -> int:
    """A process's status (negative for a signal) as a shell or a container would give it."""
    return 128 - status if status < 0 else status


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with code {status}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
