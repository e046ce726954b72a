"""The active and the start deadline. Both are worked out from times stored in the status."""

from datetime import datetime, timedelta

from deepspeed_operator.api.policy import RunPolicy
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.policies.outcome import failed_for

_WAITING = ("Pending", "Starting", "Restarting")
_ACTIVE = (*_WAITING, "Running")


def keep_clocks(status: Status, now: datetime) -> Status:
    run = status.run
    active, waiting = status.phase in _ACTIVE, status.phase in _WAITING
    stopped = (
        int((now - run.active_since).total_seconds()) if run.active_since and not active else 0
    )
    return status.with_run(
        active_seconds=run.active_seconds + stopped,
        active_since=(run.active_since or now) if active else None,
        waiting_since=(run.waiting_since or now) if waiting else None,
    )


def active_deadline(policy: RunPolicy, status: Status) -> datetime | None:
    if not (policy.active_deadline_seconds and status.run.active_since):
        return None
    left = policy.active_deadline_seconds - status.run.active_seconds
    return status.run.active_since + timedelta(seconds=left)


def start_deadline(policy: RunPolicy, status: Status) -> datetime | None:
    if not (policy.start_deadline_seconds and status.run.waiting_since):
        return None
    return status.run.waiting_since + timedelta(seconds=policy.start_deadline_seconds)


def enforce_deadlines(policy: RunPolicy, status: Status, now: datetime, *, unheard: bool) -> Status:
    """`unheard`: the pods run and we have no report. After an outage of ours, they may well have
    been training all along."""
    if (due := active_deadline(policy, status)) and due <= now:
        message = f"The job passed its deadline of {policy.active_deadline_seconds} s"
        return keep_clocks(failed_for(status, "DeadlineExceeded", message), now)
    if (due := start_deadline(policy, status)) and due <= now and not unheard:
        message = f"The ranks did not start in {policy.start_deadline_seconds} s. {status.message}"
        return keep_clocks(failed_for(status, "StartDeadlineExceeded", message), now)
    return status
