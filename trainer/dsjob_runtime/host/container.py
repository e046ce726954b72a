"""Set up the container for an arbitrary user ID, read its plan, and write to its log."""

import contextlib
import os
import pwd
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import ADDRESSES_VARIABLE, PLAN_VARIABLE, Plan
from dsjob_runtime.wire.protocol import Logged

P = TypeVar("P", bound=Plan)

_BATCH_LINES = 500
_OPEN_FILES = 65536  # no more than is needed: some programs close every possible descriptor
_captures: list[Callable[[float, list[str]], None]] = []


def init_container(plan_type: type[P]) -> P:
    """Return this process's plan, after making HOME, TMPDIR and USER usable for any user ID."""
    plan = codec.loads(plan_type, os.environ.pop(PLAN_VARIABLE))
    for variable, default in (("HOME", "/"), ("TMPDIR", "/tmp")):
        folder = os.environ.get(variable, default)
        if not os.access(folder, os.W_OK):
            os.environ[variable] = os.path.join(plan.scratch, variable.lower())
            Path(os.environ[variable]).mkdir(exist_ok=True)
    # containerd 2 allows 1,024, but the launcher, mpiexec and rank 0 need a few for each peer.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # getpass.getuser(), which torch calls, would raise
        os.environ.setdefault("USER", "dsjob")
    return plan


def own_address(fallback: str) -> str:
    """Return the pod's IP address. IPv4 is preferred, since every MPI supports it.

    `fallback`, a connection's local address, is only a fallback: on the host network under IPVS it
    is the address of the Service that was dialed.
    """
    addresses = (os.environ.get(ADDRESSES_VARIABLE) or fallback).split(",")
    return min(addresses, key=lambda address: ":" in address)


def log_lines(*lines: str) -> None:
    """Write lines to stdout. A closed pipe is ignored, so that it can't interrupt a checkpoint."""
    text = "".join(f"{line}\n" for line in lines)
    now = time.time()  # before the write: `dsjob logs` relies on the kubelet's time being later
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.buffer.flush()
    for capture in _captures:
        capture(now, text.split("\n")[:-1])


def capture_log(generation: int, on_batch: Callable[[Logged], None]) -> None:
    """Number the lines that this process logs from now on, and pass them to `on_batch` too."""
    started, count = time.time(), 0

    def capture(now: float, lines: list[str]) -> None:
        nonlocal count
        for at in range(0, len(lines), _BATCH_LINES):
            on_batch(Logged(generation, started, count + at, now, lines[at : at + _BATCH_LINES]))
        count += len(lines)

    _captures.append(capture)


def log_event(message: str) -> None:
    """Log a message from dsjob itself, as opposed to a rank's output."""
    log_lines(f"[dsjob] {message}")
