"""Why an attempt or a job failed.

Each reason is defined once, here. The retry policy, the CRD's list of reasons, `dsjob why` and the
troubleshooting page all derive from these entries.
"""

import signal
from dataclasses import dataclass
from typing import Literal

Action = Literal["Fail", "Retry", "RetryUncounted", "ReplacePod"]


@dataclass(frozen=True)
class Reason:
    """A failure reason. `cause` and `advice` are Markdown.

    `dsjob why` replaces `JOB` and `--rank N` in the advice with the job's name and the failed rank.
    """

    name: str
    action: Action  # applies if no failure rule matches
    cause: str
    advice: str
    # The job fails after this many in a row without progress. It is lower for lack of memory,
    # which a retry rarely cures.
    max_repeats: int


REGISTRY: dict[str, Reason] = {}
DEFAULT_MAX_REPEATS = 3


def _register(
    name: str, *, action: Action, cause: str, advice: str, max_repeats: int = DEFAULT_MAX_REPEATS
) -> str:
    REGISTRY[name] = Reason(name, action, cause, advice, max_repeats)
    return name


PROGRAM_ERROR = _register(
    "ProgramError",
    action="Retry",
    cause="A rank exited with a non-zero code, or was killed.",
    advice="Fix the error in the last log lines. `dsjob logs JOB --rank N` has the full log, and "
    "`dsjob run` may reproduce it on your own machine.",
)
LAUNCH_ERROR = _register(
    "LaunchError",
    action="Retry",
    cause="mpiexec or its daemon failed.",
    advice="Read mpiexec's output in `dsjob logs JOB`. The image's MPI must be MPICH or Open "
    "MPI; with no mpiexec on its PATH, the ranks are started directly.",
)
HOST_OUT_OF_MEMORY = _register(
    "HostOutOfMemory",
    action="Retry",
    cause="The kernel killed a rank or a container at its memory limit.",
    advice="Raise `resources.limits.memory`, or use fewer ranks, fewer data loader workers or "
    "less offload on each worker.",
    max_repeats=2,
)
GPU_OUT_OF_MEMORY = _register(
    "GpuOutOfMemory",
    action="Retry",
    cause="A rank ran out of GPU memory. The retry is not counted if `train` can reduce its "
    "micro-batch size.",
    advice="Use a smaller micro-batch, activation checkpointing or a higher ZeRO stage. For "
    "`train`, `dsjob estimate` finds a setting that fits.",
    max_repeats=2,
)
SHARED_MEMORY_FULL = _register(
    "SharedMemoryFull",
    action="Retry",
    cause="`/dev/shm` is full. Any SIGBUS is reported as this.",
    advice="Raise `resources.limits.memory`, half of which `/dev/shm` may use, or use fewer data "
    "loader workers.",
    max_repeats=2,
)
HANG = _register(
    "Hang",
    action="Retry",
    cause="The ranks showed no activity for longer than the hang timeout, or took no step within "
    "`runPolicy.firstStepDeadlineSeconds`.",
    advice="`dsjob logs JOB --rank N` has that rank's stack. If all ranks wait in NCCL, set "
    "`NCCL_DEBUG=INFO` and check the network. If the job was only slow, raise "
    "`runPolicy.hangTimeoutSeconds`.",
)
DOWNLOAD_FAILED = _register(
    "DownloadFailed",
    action="Retry",
    cause="The Hugging Face Hub or a data URL could not be reached.",
    advice="Check that the pods can reach the Hub or the URL, or put the files on the volume and "
    "give their path.",
)
UPLOAD_FAILED = _register(
    "UploadFailed",
    action="Retry",
    cause="The Hugging Face Hub could not be reached for `export.hub`.",
    advice="Check that the pods can reach the Hub. A finished model is still in the run directory, "
    "and the same job pushes it without training again.",
)
POD_FAILED = _register(
    "PodFailed",
    action="Retry",
    cause="A pod failed for another reason, for example by exceeding its disk limit.",
    advice="Read the pod's Events. If it filled its disk, write under `/storage`, or raise "
    "`ephemeral-storage` in `resources`.",
)
PREFLIGHT_FAILED = _register(
    "PreflightFailed",
    action="Retry",
    cause="The preflight check failed on most of the job's nodes, or on each one that it tried.",
    advice="Read the check's output in `dsjob logs JOB`, and fix `runPolicy.preflight.command` or "
    "the image. `runPolicy.preflight.enabled: false` turns the check off.",
)
HARDWARE_FAULT = _register(
    "HardwareFault",
    action="ReplacePod",
    cause="A GPU, a link or a node is faulty. If no one node is the cause, the ranks restart in "
    "place, and the retry is counted.",
    advice="Give the node and the GPU in the message to the cluster's administrators. The job "
    "avoids the nodes in `status.avoidedNodes`.",
)
STORAGE_UNAVAILABLE = _register(
    "StorageUnavailable",
    action="Retry",
    cause="The [object store](../tasks/object-storage.md) in `output` did not answer.",
    advice="Check its endpoint, such as `AWS_ENDPOINT_URL` in `env`, and that the pods can reach "
    "it. After an outage, submit the job again: it resumes from what was stored.",
)
EVICTED = _register(
    "Evicted",
    action="RetryUncounted",
    cause="A pod was drained, preempted or deleted, or its node rejected it.",
    advice="Nothing, unless it is frequent. Then raise `scheduling.priorityClassName`, and check "
    "that `runPolicy.gracePeriodSeconds` is long enough to save a checkpoint.",
)
NODE_LOST = _register(
    "NodeLost",
    action="RetryUncounted",
    cause="A pod's node stopped responding.",
    advice="Nothing, unless it is the same node each time. Then have it cordoned.",
)
ACCESS_DENIED = _register(
    "AccessDenied",
    action="Fail",
    cause="The Hugging Face Hub rejected the token.",
    advice="Set `HF_TOKEN` in `env`, from a Secret, and accept the model's terms. For "
    "`export.hub`, the token needs write access.",
)
COMMAND_NOT_FOUND = _register(
    "CommandNotFound",
    action="Fail",
    cause="The command can't be executed.",
    advice="Check `command` and `workingDir` against the image, or upload the script with `dsjob "
    "submit --code`.",
)
DIVERGED = _register(
    "Diverged",
    action="Fail",
    cause="The loss or its gradient is not finite, also when the step is repeated.",
    advice="Lower the learning rate, lengthen the warm-up, or use bf16 instead of fp16. To skip "
    "bad batches, set `train.onDivergence.action: skip`.",
)
INVALID_DATA = _register(
    "InvalidData",
    action="Fail",
    cause="A data file is missing or malformed. The message names the file and the line.",
    advice="Fix the file or the path in the message. Relative paths start at `/storage`.",
)
INVALID_SPEC = _register(
    "InvalidSpec",
    action="Fail",
    cause="A field of the spec is invalid, and the message names it. If this is found before "
    "the pods start, no failure rule applies.",
    advice="Fix the field in the message, check the file with `dsjob validate`, then delete the "
    "job and submit it again.",
)
LOSS_SCALE_COLLAPSED = _register(
    "LossScaleCollapsed",
    action="Fail",
    cause="fp16 gradients keep overflowing at the minimum loss scale.",
    advice="Use bf16 if the GPU supports it, or lower the learning rate.",
)
NESTED_LAUNCH = _register(
    "NestedLaunch",
    action="Fail",
    cause="Each rank tried to launch ranks itself, with torchrun or deepspeed.",
    advice="Set `launch: perWorker`, or use the training script itself as the command.",
)
OUTPUT_CONFLICT = _register(
    "OutputConflict",
    action="Fail",
    cause="The output directory holds another run.",
    advice="Give the job another name or `output`. To start from the other run's weights with "
    "new settings, set `train.initFrom` to its directory.",
)
STORAGE_FULL = _register(
    "StorageFull",
    action="Fail",
    cause="A disk or quota is full. The last checkpoint of a `train` job is intact.",
    advice="Free some space, or keep fewer checkpoints (`train.checkpoint.keep`). Then delete the "
    "job and submit it again: `train` resumes from its last checkpoint.",
)
STORAGE_NOT_SHARED = _register(
    "StorageNotShared",
    action="Fail",
    cause="The workers do not all see the same output directory.",
    advice="Use a ReadWriteMany claim that every node mounts, a URL as `output`, or one worker.",
)
STORAGE_NOT_WRITABLE = _register(
    "StorageNotWritable",
    action="Fail",
    cause="A worker can't write to the output directory.",
    advice="Make the directory writable for the pods' user, by default 1000, or set its owner as "
    "`runAsUser` in `workerTemplate.spec.securityContext`. For a URL, create the bucket, and give "
    "the job credentials that may list, read, write and delete under the prefix.",
)
UNUSABLE_IMAGE = _register(
    "UnusableImage",
    action="Fail",
    cause="The image lacks Python 3.10 or later, a package for the URL in `output`, or for "
    "`train` a working MPI.",
    advice="Use an image with Python 3.10 or later as `python3`, and for `train`, dsjob's "
    "trainer image or one built on it. Add any package that the message names.",
)
VALIDATION_LOSS_TOO_HIGH = _register(
    "ValidationLossTooHigh",
    action="Fail",
    cause="The validation loss is above `train.earlyStop.validationLimit`.",
    advice="Try other settings, or relax `train.earlyStop.validationLimit`.",
)

REASONS = tuple(REGISTRY)
# A retry would fail in the same way.
PERMANENT = tuple(name for name in REASONS if REGISTRY[name].action == "Fail")
# Caused by the cluster, not by the job.
BLAMELESS = tuple(name for name in REASONS if REGISTRY[name].action == "RetryUncounted")

CONNECTION_LOST = "ConnectionLost"  # a reason for a restart, but never for a failure
RESTART_REASONS = (*REASONS, CONNECTION_LOST)

# The symptoms that may point to hardware. See launcher/suspects.py.
NVML_FAULT = "NVML fault"
FAILED_CHECK = "failed check"  # of the preflight
GPU_ERROR = "GPU error"  # an error text that means this node's hardware
LINK_ERROR = "link error"  # one that the culprit's peers may raise too
CRASH, STALL, MISCALCULATION, SLOWNESS = "crash", "hang", "miscalculation", "slowdown"
NO_CULPRIT = "no culprit"

MORE_HOST_MEMORY = "Raise the workers' memory limit, or use fewer ranks or less offload on each."
MORE_GPU_MEMORY = "Use a smaller micro-batch, activation checkpointing or a higher ZeRO stage."


@dataclass(frozen=True)
class Failure:
    """One failure of a rank, a worker or a pod. Its field names are part of the wire format."""

    reason: str
    message: str
    worker: int | None = None
    rank: int | None = None
    exit_code: int | None = None
    log_tail: str = ""
    secondary: bool = False  # caused by another rank's exit, which is the root cause
    mended: bool = False  # the next attempt uses adjusted settings, so it may succeed
    symptom: str = ""  # how it may point to hardware; empty if its cause is known


class JobError(Exception):
    """A failure with a known cause, shown to the user as a message and not as a traceback."""

    def __init__(
        self, reason: str, message: str, worker: int | None = None, mended: bool = False
    ) -> None:
        super().__init__(message)
        self.failure = Failure(reason, message, worker, mended=mended)


def exit_code(status: int) -> int:
    """Convert a process status (negative for a signal) to the exit code that a shell reports."""
    return 128 - status if status < 0 else status


def describe_exit(status: int) -> str:
    """Describe a process status, for example as "was killed by SIGKILL"."""
    if status >= 0:
        return f"exited with code {status}"
    names = {int(known): known.name for known in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
