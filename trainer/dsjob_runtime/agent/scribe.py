"""Writes the lines of the launcher's chronicle in the run's folder."""

import contextlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.report import CHRONICLE_FILE


class Scribe:
    def __init__(self, plan: AgentPlan) -> None:
        self._file, self._job = Path(plan.output_dir, CHRONICLE_FILE), plan.job
        self._thread = ThreadPoolExecutor(1)  # slow storage must not hold up the agent

    def append(self, line: dict[str, Any]) -> None:
        plain = {name: _for_json(value) for name, value in line.items()}
        self._thread.submit(self._write, json.dumps({"job": self._job, **plain}))

    def _write(self, text: str) -> None:
        # Opened each time, since the next line may be another worker's.
        with contextlib.suppress(OSError), self._file.open("a") as file:
            file.write(text + "\n")


def _for_json(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
