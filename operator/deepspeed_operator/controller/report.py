"""Parse a launcher's report. It comes from the user's image, so it is untrusted."""

import dataclasses
import math
import re
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from deepspeed_operator.api.spec import MAX_WORKERS
from dsjob_runtime.failures import RESTART_REASONS
from dsjob_runtime.wire.report import NOTICES_KEPT, Report

MAX_BYTES = 256 << 10
_MAX_TEXT_LENGTH = 2000
_MAX_COUNT = 1 << 53
_REASON = re.compile(r"[A-Z][A-Za-z0-9]{0,63}")

_adapter = TypeAdapter(Report | None, config=ConfigDict(strict=True))


def parse_report(text: str | bytes) -> Report | None:
    """Return the report with its values bounded, or None if it is invalid or too large."""
    try:
        report = _adapter.validate_json(text) if len(text) <= MAX_BYTES else None
        return report and _sanitize(report, "")
    except (ValidationError, ValueError):
        return None


def _sanitize(value: Any, field: str) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {name: _sanitize(inner, name) for name, inner in vars(value).items()}
        return dataclasses.replace(value, **fields)
    if isinstance(value, list):
        limit = MAX_WORKERS if field == "workers" else NOTICES_KEPT
        return [_sanitize(inner, field) for inner in value[-limit:]]
    if isinstance(value, dict):  # counts by reason, which become labels of a metric
        return {k: _sanitize(count, field) for k, count in value.items() if k in RESTART_REASONS}
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    if isinstance(value, int) and not 0 <= value < _MAX_COUNT:
        raise ValueError(f"{field} is out of range")
    if isinstance(value, str):
        if field == "reason" and not _REASON.fullmatch(value):
            raise ValueError("a reason is one word")
        return printable(
            value[-_MAX_TEXT_LENGTH:] if field == "log_tail" else value[:_MAX_TEXT_LENGTH]
        )
    return value


def printable(text: str) -> str:
    """Strip ANSI colours and control codes, which `kubectl describe` could send to a terminal."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
