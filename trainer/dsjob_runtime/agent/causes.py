"""Why a rank failed, from its exit status, its last words and the kernel's counts."""

import contextlib
import re
import signal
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
# What gloo, NCCL and the rendezvous say when another rank has gone.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by peer|ncclRemoteError|remote process exited"
    r"|DistNetworkError|gloo.*(Broken pipe|Connection refused)|Failed to recv, got 0 bytes"
)
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?((?:\w+\.)*[A-Z]\w*(?:Error|Exception)\b.*)")
_LONGEST_CAUSE = 300


def diagnose(who: str, status: int, tail: list[str], oom_killed: bool) -> Failure:
    # From the last exception on: an earlier one may have been caught.
    raised = [(n, found[1]) for n, line in enumerate(tail) if (found := _EXCEPTION.match(line))]
    first, exception = raised[-1] if raised and status in (1, -signal.SIGABRT) else (-3, "")
    words = "\n".join(tail[first:])
    if oom_killed or _HOST_MEMORY.search(words):
        message = f"{who} ran out of host memory. {failures.MORE_HOST_MEMORY}"
        return Failure(failures.HOST_OUT_OF_MEMORY, message)
    if _GPU_MEMORY.search(words):
        message = f"{who} ran out of GPU memory. {failures.MORE_GPU_MEMORY}"
        return Failure(failures.GPU_OUT_OF_MEMORY, message)
    plain = f"{who} {failures.describe_exit(status)}"
    if status == -signal.SIGBUS or _SHARED_MEMORY.search(words):
        advice = "It has half of the memory limit: raise that, or use fewer data loader workers."
        message = f"{plain}, which means that /dev/shm is most likely full. {advice}"
        return Failure(failures.SHARED_MEMORY_FULL, message)
    message = f"{plain}: {exception[:_LONGEST_CAUSE]}" if exception else plain
    secondary = status != -signal.SIGKILL and bool(_LOST_PEER.search(words))
    return Failure(failures.PROGRAM_ERROR, message, secondary=secondary)


def oom_kills(root: Path = CGROUP) -> int:
    """How many processes the kernel has killed for memory in our cgroup. 0 if it does not say."""
    own = {}
    with contextlib.suppress(OSError):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = dict(line.split(":", 2)[1:] for line in lines)
    # Version 2 and then 1. A container has its own cgroup mounted as the root.
    for controller, file in (("", "memory.events"), ("memory", "memory.oom_control")):
        for folder in (own.get(controller, "").lstrip("/"), ""):
            with contextlib.suppress(OSError, TypeError):
                text = (root / controller / folder / file).read_text()
                return int(re.search(r"^oom_kill (\d+)", text, re.MULTILINE)[1])  # type: ignore[index]
    return 0
