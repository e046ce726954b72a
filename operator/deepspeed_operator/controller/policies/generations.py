"""Start a new generation of a job's pods."""

from collections import Counter

from deepspeed_operator.api.status import Status


def next_generation(status: Status, *, keep_workers: bool) -> Status:
    """Start a new generation, which replaces the launcher and optionally the workers."""
    generation = status.run.generation + 1
    return status.with_run(
        generation=generation,
        oldest_generation=status.run.oldest_generation if keep_workers else generation,
        pods_started=False,
        recovering=keep_workers and (status.run.pods_started or status.run.recovering),
        notices_seen=0,
        holding_since=None,
        members=None,
        unfit_since=None,
        supported=True,
    )


def suspend(status: Status, reason: str, message: str) -> Status:
    """Return the Suspended status, whose next generation starts with no pods."""
    if status.phase not in (None, "Suspended"):
        status = next_generation(status, keep_workers=False).with_run(
            not_before=None, supported=False, workers=None, stalled_until=None
        )
    return status.in_phase("Suspended", reason, message)


def count_restart(status: Status, reason: str) -> Status:
    reasons = dict(Counter(status.restarts_by_reason) + Counter([reason]))
    return status.but(restarts=status.restarts + 1, restarts_by_reason=reasons)
