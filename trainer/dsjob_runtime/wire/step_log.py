"""The format of a script's step log. launcher/step_log.py builds its lines."""

from collections.abc import Iterable
from typing import Any

STEP_LOG_FILE = "dsjob-metrics.jsonl"
STEP_LOG_VERSION = 1


def without_repeats(lines: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the lines whose steps no later attempt, or later training, has gone back before."""
    kept: list[dict[str, Any]] = []
    for line in lines:
        while kept and kept[-1]["step"] >= line["step"]:
            kept.pop()
        kept.append(line)
    return kept
