"""Collect the ranks' stack traces after a hang."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from dsjob_runtime.agent.environment import stacks_folder
from dsjob_runtime.agent.live_stacks import live_stack
from dsjob_runtime.agent.rank import Rank
from dsjob_runtime.host.container import log_lines
from dsjob_runtime.rank.heartbeat import STACKS_SIGNAL
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import AgentPlan

_DUMP_SECONDS = 0.5
_MAX_FRAMES = 12


async def dump_stacks(
    plan: AgentPlan, ranks: list[Rank], redact: Callable[[str], str]
) -> list[p.Stack]:
    """Log all threads of each rank, and return the innermost frames of each main thread."""
    files = {r.number: stacks_folder(plan) / str(r.number % plan.ranks_per_worker) for r in ranks}
    for rank in ranks:
        with contextlib.suppress(OSError):
            files[rank.number].write_bytes(b"")
            if rank.beat and not rank.ended:  # the first heartbeat installs the signal handler
                os.kill(rank.beat.pid, STACKS_SIGNAL)
    unwatched = [rank for rank in ranks if not (rank.beat or rank.ended)]
    _, *texts = await asyncio.gather(
        asyncio.sleep(_DUMP_SECONDS, ""), *(live_stack(plan, rank) for rank in unwatched)
    )
    main_threads = {rank.number: text for rank, text in zip(unwatched, texts, strict=True)}
    stacks = []
    for rank in ranks:
        text = main_threads.get(rank.number, "")
        with contextlib.suppress(OSError):
            text = text or files[rank.number].read_text(errors="replace")
        text = redact(text).strip()
        log_lines(*(f"[rank {rank.number}] {line}" for line in text.splitlines() if line))
        main_thread = text.rpartition("\n\n")[2].splitlines()  # Python lists it last
        stacks.append(p.Stack(rank.number, main_thread[1 : _MAX_FRAMES + 1]))
    return stacks
