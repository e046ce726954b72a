"""Goodput: the time in steps that were kept, over the time that the job has held workers."""

from datetime import datetime

from deepspeed_operator.api.status import Status


def goodput(status: Status, now: datetime) -> float | None:
    kept, held = status.progress and status.progress.kept_seconds, _held_seconds(status, now)
    return round(min(1.0, kept / held), 3) if kept and held else None


def keep_goodput(before: Status, status: Status, now: datetime) -> Status:
    run = status.run
    if bool(status.workers) != bool(run.held_since):
        since = now if status.workers else None
        status = status.with_run(held_seconds=_held_seconds(status, now), held_since=since)
    # Not as time passes, or there would be a write whenever we looked.
    if (status.progress, status.phase) != (before.progress, before.phase):
        status = status.but(goodput=goodput(status, now))
    return status


def _held_seconds(status: Status, now: datetime) -> int:
    since = status.run.held_since
    return status.run.held_seconds + (int((now - since).total_seconds()) if since else 0)
