"""Make a container livable under any user id, and read the plan that it was given."""

import contextlib
import os
import pwd
import sys
from pathlib import Path
from typing import TypeVar

from dsjob_runtime.wire import codec
from dsjob_runtime.wire.plan import ADDRESSES_VARIABLE, PLAN_VARIABLE, Plan

P = TypeVar("P", bound=Plan)


def settle_in(kind: type[P]) -> P:
    plan = codec.loads(kind, os.environ.pop(PLAN_VARIABLE))
    for variable, usual in (("HOME", "/"), ("TMPDIR", "/tmp")):
        folder = os.environ.get(variable, usual)
        if not os.access(folder, os.W_OK):
            os.environ[variable] = os.path.join(plan.scratch, variable.lower())
            Path(os.environ[variable]).mkdir(exist_ok=True)
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:  # getpass.getuser(), which torch calls, would raise
        os.environ.setdefault("USER", "dsjob")
    return plan


def own_address(otherwise: str) -> str:
    """The pod's, and IPv4 if it has both, which every MPI can use. A connection's own end is only
    second best: on the host's network under IPVS it is the address of the Service dialled."""
    addresses = (os.environ.get(ADDRESSES_VARIABLE) or otherwise).split(",")
    return min(addresses, key=lambda address: ":" in address)


def say(*lines: str) -> None:
    """Write to this process's log. A reader that has gone must not stop a checkpoint."""
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.buffer.write("".join(f"{line}\n" for line in lines).encode(errors="replace"))
        sys.stdout.buffer.flush()


def say_event(message: str) -> None:
    say(f"[dsjob] {message}")
