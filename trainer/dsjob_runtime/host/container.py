"""Set up the container for an arbitrary user ID, read its plan, and write to its log."""

import contextlib
import os
import pwd
import sys
from pathlib import Path
from typing import TypeVar

from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import ADDRESSES_VARIABLE, PLAN_VARIABLE, Plan

P = TypeVar("P", bound=Plan)


def init_container(plan_type: type[P]) -> P:
    """Return this process's plan, after making HOME, TMPDIR and USER usable for any user ID."""
    plan = codec.loads(plan_type, os.environ.pop(PLAN_VARIABLE))
    for variable, default in (("HOME", "/"), ("TMPDIR", "/tmp")):
        folder = os.environ.get(variable, default)
        if not os.access(folder, os.W_OK):
            os.environ[variable] = os.path.join(plan.scratch, variable.lower())
            Path(os.environ[variable]).mkdir(exist_ok=True)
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
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))
        sys.stdout.buffer.flush()


def log_event(message: str) -> None:
    """Log a message from dsjob itself, as opposed to a rank's output."""
    log_lines(f"[dsjob] {message}")
