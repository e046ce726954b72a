"""Classify a rank's failure from its exit status, its last log lines and the OOM kill count."""

import contextlib
import re
import signal
from collections.abc import Sequence
from pathlib import Path

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.memory import CGROUP

_GPU_MEMORY = re.compile(
    r"(CUDA|HIP)( error:)? out of memory|torch\.(cuda\.)?OutOfMemoryError"
    r"|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure.*out of memory"
)
_HOST_MEMORY = re.compile(r"\bMemoryError\b|DefaultCPUAllocator: can't allocate|std::bad_alloc")
_SHARED_MEMORY = re.compile(
    r"insufficient shared memory|out of shared memory|unable to allocate shared memory"
    r"|unable to write to file </torch_|(creating|extend).*(shared memory segment|/dev/shm)"
    r"|No space left on device.*/dev/shm"
)
_DISK = re.compile(r"No space left on device|Disk quota exceeded")
# The errors of gloo, NCCL and the rendezvous when a peer has exited.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|ncclRemoteError|remote process exited"
    r"|DistNetworkError|gloo.*(Broken pipe|Connection refused)|Failed to recv, got 0 bytes"
)
# What the errors of CUDA and NCCL say of the hardware, the most telling first.
_SYMPTOMS = {
    failures.GPU_ERROR: re.compile(
        r"uncorrectable ECC error|cudaErrorECCUncorrectable|GPU is lost"
        r"|GPU requires reset|async fatal event|communicator encountered a fatal error"
    ),
    failures.LINK_ERROR: re.compile(r"uncorrectable NVLink error|cudaErrorNvlinkUncorrectable"),
    failures.CRASH: re.compile(
        r"illegal memory access|illegal instruction was|misaligned address|device-side assert"
        r"|unspecified launch failure|CUDA (error: )?unknown error"
        r"|Invalid access of peer GPU memory|CU(BLAS|DNN)_STATUS_(EXECUTION_FAILED|INTERNAL_ERROR)"
    ),
    failures.NO_CULPRIT: re.compile(
        r"unhandled (cuda|system) error|Watchdog caught collective operation timeout"
        r"|NET/IB ?: Got completion from peer"
    ),
}
_GPU_LIBRARY = re.compile(r"cuda|nccl|cublas|cudnn", re.IGNORECASE)
_CRASH_SIGNALS = (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?((?:\w+\.)*[A-Z]\w*(?:Error|Exception)\b.*)")
_MAX_CAUSE_LENGTH = 300


def diagnose(
    who: str, status: int, tail: list[str], oom_killed: bool, earlier: Sequence[str] = ()
) -> Failure:
    """Return the failure of a process that exited with `status`. `who` names it in the message.

    `earlier` are the lines before the tail.
    """
    # Search from the last exception on, since an earlier one may have been caught.
    raised = [(n, found[1]) for n, line in enumerate(tail) if (found := _EXCEPTION.match(line))]
    if raised and status in (1, -signal.SIGABRT):
        first, exception = raised[-1]
    else:
        first, exception = -3, ""  # only the last three lines
    text = "\n".join(tail[first:])
    if oom_killed or _HOST_MEMORY.search(text):
        message = f"{who} ran out of host memory. {failures.MORE_HOST_MEMORY}"
        return Failure(failures.HOST_OUT_OF_MEMORY, message)
    if _GPU_MEMORY.search(text):
        message = f"{who} ran out of GPU memory. {failures.MORE_GPU_MEMORY}"
        return Failure(failures.GPU_OUT_OF_MEMORY, message)
    summary = f"{who} {failures.describe_exit(status)}"
    if status == -signal.SIGBUS or _SHARED_MEMORY.search(text):
        advice = "Its size is half the memory limit: raise that, or use fewer data loader workers."
        message = f"{summary}, which means that /dev/shm is most likely full. {advice}"
        return Failure(failures.SHARED_MEMORY_FULL, message)
    if _DISK.search(exception):
        return Failure(failures.STORAGE_FULL, f"{summary}: {exception[:_MAX_CAUSE_LENGTH]}")
    symptom, cause, secondary = "", exception, False
    if status != -signal.SIGKILL:
        secondary = bool(_LOST_PEER.search(text))
        # Any other exception explains itself, whatever the program printed before it.
        is_unexplained = _GPU_LIBRARY.search(exception) if exception else status < 0
        lines = [*earlier, *tail] if is_unexplained else []
        symptom, cause = _find_symptom(lines, status, exception)
    if symptom in (failures.GPU_ERROR, failures.LINK_ERROR):
        secondary = False
    message = f"{summary}: {cause[:_MAX_CAUSE_LENGTH]}" if cause else summary
    return Failure(failures.PROGRAM_ERROR, message, secondary=secondary, symptom=symptom)


def _find_symptom(lines: list[str], status: int, exception: str) -> tuple[str, str]:
    """Return how a failure may point to hardware, and the line that says so."""
    for symptom, pattern in _SYMPTOMS.items():
        for line in (exception, *reversed(lines)):
            if found := pattern.search(line):
                return symptom, line[max(0, found.end() - _MAX_CAUSE_LENGTH // 2) :].strip()
    if exception or -status not in _CRASH_SIGNALS:
        return "", exception
    return failures.NO_CULPRIT if any(map(_LOST_PEER.search, lines)) else failures.CRASH, ""


def oom_kills(root: Path = CGROUP) -> int:
    """Return how many processes the OOM killer has killed in this cgroup, or 0 if unknown."""
    cgroup_paths = {}
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        cgroup_paths = dict(line.split(":", 2)[1:] for line in lines)
    # Try cgroup v2, then v1. In a container, the process's cgroup is mounted as the root.
    for controller, file in (("", "memory.events"), ("memory", "memory.oom_control")):
        for folder in (cgroup_paths.get(controller, "").lstrip("/"), ""):
            with contextlib.suppress(OSError, TypeError):
                text = (root / controller / folder / file).read_text()
                return int(re.search(r"^oom_kill (\d+)", text, re.MULTILINE)[1])  # type: ignore[index]
    return 0
