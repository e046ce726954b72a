"""With no gang scheduler, jobs that each hold part of the GPUs could wait on each other for ever.

So a job that has had room for only some of its workers for a while lets go if another job also
waits for room. The older of two holds on longer, and by then the younger's GPUs are its own.
"""

from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed
from deepspeed_operator.controller.policies.losses import next_generation
from deepspeed_operator.controller.policies.waiting import QUOTA_EXCEEDED, UNSCHEDULABLE

_SENIORITY = 4
_MOST_DOUBLINGS = 3


def wants_room(status: Status) -> bool:
    """Not so a job that waits for a claim, or a kind of node: no other job is in its way."""
    no_room = status.reason == UNSCHEDULABLE and "Insufficient" in status.message
    return no_room or status.reason == QUOTA_EXCEEDED


def let_go_if_due(
    job: Job, status: Status, crew: Crew, seen: Observed, hold_seconds: int, now: datetime
) -> Status:
    holding = wants_room(status) and any(pod.node for pod in crew.workers)
    if not holding or job.scheduling.provider:
        return status.with_run(holding_since=None) if status.run.holding_since else status
    since = status.run.holding_since or now
    patience = hold_seconds * (1 if seen.rival == "older" else _SENIORITY)
    if not seen.rival or now < since + timedelta(seconds=patience):
        return status.with_run(holding_since=since)

    away = hold_seconds << min(status.run.setbacks, _MOST_DOUBLINGS)
    message = f"Gave up its pods for {away} s, as another job needs the room. {status.message}"
    return (
        next_generation(status, keep_workers=False)
        .in_phase("Pending", "Yielded", message)
        .with_run(setbacks=status.run.setbacks + 1, not_before=now + timedelta(seconds=away))
    )
