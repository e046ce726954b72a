"""Goodput: time in steps that were not lost to a failure, over time with running workers."""

from datetime import datetime

from deepspeed_operator.api.status import Status


def goodput(status: Status, now: datetime) -> float | None:
    kept = status.progress and status.progress.kept_seconds
    held = _held_seconds(status, now)
    return round(min(1.0, kept / held), 3) if kept and held else None


def update_goodput(before: Status, status: Status, now: datetime) -> Status:
    """Track the time with running workers, and refresh status.goodput."""
    run = status.run
    if bool(status.workers) != bool(run.held_since):
        since = now if status.workers else None
        status = status.with_run(held_seconds=_held_seconds(status, now), held_since=since)
    # Only when something else changed, or every reconcile would write the status.
    if (status.progress, status.phase) != (before.progress, before.phase):
        status = status.but(goodput=goodput(status, now))
    return status


def _held_seconds(status: Status, now: datetime) -> int:
    since = status.run.held_since
    return status.run.held_seconds + (int((now - since).total_seconds()) if since else 0)
