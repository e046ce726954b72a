"""The active deadline and the start deadline, computed from times stored in the status."""

from datetime import datetime, timedelta

from deepspeed_operator.api.policy import RunPolicy
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.policies.completion import fail_with_reason

_WAITING = ("Pending", "Starting", "Restarting")
_ACTIVE = (*_WAITING, "Running")


def update_timers(status: Status, now: datetime) -> Status:
    """Start or stop each deadline's timer to match the phase."""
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


def enforce_deadlines(
    policy: RunPolicy, status: Status, now: datetime, *, report_missing: bool
) -> Status:
    """Fail the job if a deadline has passed.

    `report_missing` means that the pods run but no report has arrived. After an outage of the
    operator they may have been training all along, so the start deadline is not enforced.
    """
    if (due := active_deadline(policy, status)) and due <= now:
        message = f"The job exceeded its deadline of {policy.active_deadline_seconds} s"
        return update_timers(fail_with_reason(status, "DeadlineExceeded", message), now)
    if (due := start_deadline(policy, status)) and due <= now and not report_missing:
        message = f"The ranks did not start in {policy.start_deadline_seconds} s. {status.message}"
        return update_timers(fail_with_reason(status, "StartDeadlineExceeded", message), now)
    return status
