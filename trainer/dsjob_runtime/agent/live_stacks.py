"""Serve the stacks of running ranks to `dsjob stacks`, on a socket inside the pod."""

import asyncio
import contextlib
import os
import re
import signal
from pathlib import Path

from dsjob_runtime.agent.environment import stacks_folder
from dsjob_runtime.agent.rank import Rank
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.wire import codec
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import STACKS_SOCKET, AgentPlan

_SIGNAL = signal.SIGRTMIN + 8  # see site/_dsjob_stacks.py
_POLL_SECONDS = 0.1
_POLLS = 30


async def serve_stacks(plan: AgentPlan, relay: Relay) -> None:
    """Answer each connection with a Stacks message. A rank that gave none has no frames."""
    lock = asyncio.Lock()

    async def respond(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async with lock:
            ranks = [rank for rank in relay.ranks.values() if not rank.ended]
            texts = await asyncio.gather(*(live_stack(plan, rank) for rank in ranks))
        stacks = [
            p.Stack(rank.number, [x.strip() for x in relay.redact(text).splitlines()[1:]])
            for rank, text in zip(ranks, texts, strict=True)
        ]
        writer.write(codec.dumps(p.Stacks(stacks)).encode())
        writer.close()

    await asyncio.start_unix_server(respond, os.path.join(plan.scratch, STACKS_SOCKET))


async def live_stack(plan: AgentPlan, rank: Rank) -> str:
    """Return the stack of a rank's main thread, or "" if it gives none."""
    file = stacks_folder(plan) / f"{rank.number % plan.ranks_per_worker}.live"
    text = ""
    with contextlib.suppress(OSError):
        if pids := _listeners(file.resolve()):
            file.write_bytes(b"")
            # With no heartbeat to name it, the rank is the oldest. The others are its children.
            os.kill(rank.beat.pid if rank.beat and rank.beat.pid in pids else pids[0], _SIGNAL)
            for _ in range(_POLLS):
                await asyncio.sleep(_POLL_SECONDS)
                earlier, text = text, file.read_text(errors="replace")
                if text and text == earlier:
                    break
    # A rank that was stopped answers earlier requests too.
    return text[max(0, text.rfind("Stack (most recent call first)")) :]


def _listeners(file: Path) -> list[int]:
    """Return the processes that dump to `file`, oldest first. The signal would kill any other."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            caught = re.search(rb"^SigCgt:\s*(\w+)", (process / "status").read_bytes(), re.M)
            if caught and int(caught[1], 16) >> (_SIGNAL - 1) & 1 and _has_open(process, file):
                start_time = (process / "stat").read_bytes().rpartition(b")")[2].split()[19]
                found.append((int(start_time), int(process.name)))
    return [pid for _, pid in sorted(found)]


def _has_open(process: Path, file: Path) -> bool:
    for link in (process / "fd").iterdir():
        with contextlib.suppress(OSError):  # it was closed meanwhile
            if link.readlink() == file:
                return True
    return False
