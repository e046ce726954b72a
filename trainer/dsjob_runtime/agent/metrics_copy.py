"""Give a script's run a metrics.jsonl: its step log, without the steps that were done again.

A script may have a file of that name itself, and create it at any time. So the copy exists only
while no rank runs, and never replaces another file.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from dsjob_runtime.agent.run_log_writer import RunFile
from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.step_log import STEP_LOG_FILE, without_repeats

_COPY = "metrics.jsonl"
_OWN_FIELDS = {"job", "formatVersion", "attempt", "step"}


def remove_metrics_copy(plan: AgentPlan) -> None:
    with contextlib.suppress(OSError):
        copy = RunFile(plan, _COPY)
        if _is_own(copy.read()):
            copy.remove()


def write_metrics_copy(plan: AgentPlan) -> None:
    with contextlib.suppress(OSError):
        copy, log = RunFile(plan, _COPY), RunFile(plan, STEP_LOG_FILE).read()
        if log and ((existing := copy.read()) is None or _is_own(existing)):
            lines = without_repeats(_own_lines(log))
            copy.write("".join(json.dumps(line) + "\n" for line in lines).encode())


def _is_own(contents: bytes | None) -> bool:
    return any(_own_lines((contents or b"").partition(b"\n")[0]))


def _own_lines(contents: bytes) -> Iterator[dict[str, Any]]:
    for text in contents.splitlines():
        with contextlib.suppress(ValueError):  # cut short by a crash
            if isinstance(line := json.loads(text), dict) and line.keys() >= _OWN_FIELDS:
                yield line
