"""A job with nodes for only some of its workers holds GPUs for nothing, and two such jobs could
wait on each other for ever. So after a while it lets go, if that can help."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed, Rival
from deepspeed_operator.controller.policies.losses import next_generation
from deepspeed_operator.controller.policies.waiting import (
    CREATE_REFUSED,
    QUOTA_EXCEEDED,
    UNSCHEDULABLE,
)

_SENIORITY = 4
_MOST_DOUBLINGS = 3


def wants_room(status: Status) -> bool:
    """Not so a job that waits for a claim, or a kind of node: no other job is in its way."""
    no_room = status.reason == UNSCHEDULABLE and "Insufficient" in status.message
    return no_room or status.reason == QUOTA_EXCEEDED


def rival_of(job: Job, wanting_room: Iterable[Job]) -> Rival | None:
    if not job.status.run.holding_since:
        return None
    rivals = [
        other
        for other in wanting_room
        if other.uid != job.uid
        and (other.status.reason != QUOTA_EXCEEDED or other.namespace == job.namespace)
    ]
    holders = [(other.created, other.uid) for other in rivals if other.status.run.holding_since]
    if holders and min(holders) < (job.created, job.uid):
        return "older holder"
    return "other" if rivals else None


def let_go_if_due(
    job: Job, status: Status, crew: Crew, seen: Observed, hold_seconds: int, now: datetime
) -> Status:
    stuck = status.reason in (UNSCHEDULABLE, QUOTA_EXCEEDED, CREATE_REFUSED)
    if not (stuck and any(pod.node for pod in crew.workers)):
        return status.with_run(holding_since=None) if status.run.holding_since else status

    longer = hold_seconds << min(status.run.setbacks, _MOST_DOUBLINGS)
    patience, away, why = None, longer, "another job needs the room"
    if job.scheduling.provider:  # it has lost a pod, and there is no room for a new one
        patience, away, why = hold_seconds, 0, "it must queue again as a whole"
    elif status.reason == CREATE_REFUSED:
        patience, why = hold_seconds, "the others can't be made"
    elif wants_room(status) and seen.rival:
        # Of two holders the younger goes first, and its GPUs may be all that the older lacks.
        # Any other rival may never fit, so each time that letting go did not help, we wait longer.
        patience = hold_seconds if seen.rival == "older holder" else _SENIORITY * longer

    since = status.run.holding_since or now
    if patience is None or now < since + timedelta(seconds=patience):
        return status.with_run(holding_since=since)
    return (
        next_generation(status, keep_workers=False)
        .in_phase("Pending", "Yielded", f"Gave up its pods, as {why}. {status.message}")
        .with_run(setbacks=status.run.setbacks + 1, not_before=now + timedelta(seconds=away))
    )
