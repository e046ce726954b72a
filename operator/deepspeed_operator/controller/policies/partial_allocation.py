"""Release a partially scheduled job's pods after a while, if that can help.

Such a job holds GPUs without using them, and two such jobs could deadlock.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Competitor, JobPods, Observed
from deepspeed_operator.controller.policies.phase import (
    CREATE_REFUSED,
    QUOTA_EXCEEDED,
    UNSCHEDULABLE,
)
from deepspeed_operator.controller.policies.pod_failure import next_generation

_OLDER_JOB_FACTOR = 4
_MAX_DOUBLINGS = 3


def needs_capacity(status: Status) -> bool:
    """Return whether the job waits for capacity or quota that another job could free.

    A job that waits for a claim or a kind of node does not.
    """
    insufficient = status.reason == UNSCHEDULABLE and "Insufficient" in status.message
    return insufficient or status.reason == QUOTA_EXCEEDED


def find_competitor(job: Job, needing_capacity: Iterable[Job]) -> Competitor | None:
    """Return whether other jobs need capacity, and whether an older one also holds pods."""
    if not job.status.run.holding_since:
        return None
    competitors = [
        other
        for other in needing_capacity
        if other.uid != job.uid
        and (other.status.reason != QUOTA_EXCEEDED or other.namespace == job.namespace)
    ]
    holders = [
        (other.created, other.uid) for other in competitors if other.status.run.holding_since
    ]
    if holders and min(holders) < (job.created, job.uid):
        return "older holder"
    return "other" if competitors else None


def release_if_due(
    job: Job,
    status: Status,
    job_pods: JobPods,
    observed: Observed,
    hold_seconds: int,
    now: datetime,
) -> Status:
    """Release the pods of a job that has been partially scheduled for too long."""
    stuck = status.reason in (UNSCHEDULABLE, QUOTA_EXCEEDED, CREATE_REFUSED)
    if not (stuck and any(pod.node for pod in job_pods.workers)):
        return status.with_run(holding_since=None) if status.run.holding_since else status

    backoff = hold_seconds << min(status.run.setbacks, _MAX_DOUBLINGS)
    wait_seconds = None
    retry_seconds = backoff
    why = "another job needs the capacity"
    if job.scheduling.provider:  # it lost a pod, and there is no capacity for a replacement
        wait_seconds = hold_seconds
        retry_seconds = 0
        why = "the entire gang must queue again"
    elif status.reason == CREATE_REFUSED:
        wait_seconds = hold_seconds
        why = "the remaining pods can't be created"
    elif needs_capacity(status) and observed.competitor:
        # Of two partially scheduled jobs the younger releases first: its GPUs may be all that the
        # older lacks. Any other competitor may never fit, so back off each time that releasing did
        # not help.
        wait_seconds = (
            hold_seconds if observed.competitor == "older holder" else _OLDER_JOB_FACTOR * backoff
        )

    since = status.run.holding_since or now
    if wait_seconds is None or now < since + timedelta(seconds=wait_seconds):
        return status.with_run(holding_since=since)
    return (
        next_generation(status, keep_workers=False)
        .in_phase("Pending", "Yielded", f"Released its pods because {why}. {status.message}")
        .with_run(
            setbacks=status.run.setbacks + 1, not_before=now + timedelta(seconds=retry_seconds)
        )
    )
