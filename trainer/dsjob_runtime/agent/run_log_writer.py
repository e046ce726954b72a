"""Write the launcher's run log to the output directory."""

import contextlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.report import RUN_LOG_FILE


class RunLogWriter:
    """Appends JSON lines in a background thread, and ignores write errors."""

    def __init__(self, plan: AgentPlan) -> None:
        self._file = Path(plan.output_dir, RUN_LOG_FILE)
        self._job = plan.job
        self._thread = ThreadPoolExecutor(1)  # slow storage must not block the agent

    def append(self, line: dict[str, Any]) -> None:
        fields = {name: _json_safe(value) for name, value in line.items()}
        self._thread.submit(self._write, json.dumps({"job": self._job, **fields}))

    def _write(self, text: str) -> None:
        # Reopen for each line, since another worker may write the next one.
        with contextlib.suppress(OSError), self._file.open("a") as file:
            file.write(text + "\n")


def _json_safe(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
