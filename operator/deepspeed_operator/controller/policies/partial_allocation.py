"""Release the pods of a job that can't start, so that it holds nothing for long."""

from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import (
    CREATE_REFUSED,
    QUOTA_EXCEEDED,
    UNSCHEDULABLE,
    JobPods,
    Observed,
)
from deepspeed_operator.controller.policies.generations import next_generation

_MAX_DOUBLINGS = 3
_LONG_HOLD_SECONDS = 600  # enough for an autoscaler to add nodes
_FIRST_STALL = 10  # times holdSeconds
_MAX_STALL_DOUBLINGS = 7


def release(status: Status, why: str) -> Status:
    message = f"Released its pods because {why}"
    return next_generation(status, keep_workers=False).in_phase("Pending", "Yielded", message)


def release_if_due(
    job: Job,
    status: Status,
    job_pods: JobPods,
    observed: Observed,
    hold_seconds: int,
    now: datetime,
) -> Status:
    """Release the pods of a job that has been unable to start for too long.

    If that was in its turn, the cause is one that the queue can't see, such as a missing claim. It
    then goes behind the other jobs for a while, which doubles each time.
    """
    turn, run = observed.turn, status.run
    if run.stalled_until and (run.stalled_until <= now or run.pods_started):
        status = status.with_run(stalled_until=None)
    stuck = status.reason in (UNSCHEDULABLE, QUOTA_EXCEEDED, CREATE_REFUSED)
    depends_on_others = bool(turn and turn.depends_on_others)
    stuck |= depends_on_others or _replacement_is_not_admitted(job, status, job_pods, now)
    refused = turn and not turn.creates_workers
    holding = any(pod.node or refused for pod in job_pods.workers)
    is_last = status.run.stalled_until or (turn and turn.too_large and not depends_on_others)
    blocking = not (job.scheduling.provider or refused or is_last)
    if not (stuck and (holding or blocking)):
        return status.with_run(holding_since=None)

    since = run.holding_since or now
    wait_seconds = max(hold_seconds, _LONG_HOLD_SECONDS if depends_on_others else 0)
    if now < since + timedelta(seconds=wait_seconds):
        return status.with_run(holding_since=since)
    if blocking:
        seconds = hold_seconds * _FIRST_STALL << min(run.stalls, _MAX_STALL_DOUBLINGS)
        until = now + timedelta(seconds=seconds)
        status = status.with_run(stalled_until=until, stalls=run.stalls + 1, holding_since=None)
    if not holding:
        return status
    if job.scheduling.provider:
        return release(status, f"the entire gang must queue again. {status.message}")
    released = release(status, f"the others can't start. {status.message}")
    if refused:  # it creates no pod until the cause is gone
        return released
    backoff = timedelta(seconds=hold_seconds << min(run.setbacks, _MAX_DOUBLINGS))
    return released.with_run(setbacks=run.setbacks + 1, not_before=now + backoff)


def _replacement_is_not_admitted(job: Job, status: Status, pods: JobPods, now: datetime) -> bool:
    """Return whether a Kueue group lacks a pod, although the pods that it replaces have stopped."""
    lacking = pods.missing or any(pod.gated for pod in pods.current)
    stopping = any(pod.may_run_ranks(now) for pod in pods.stale_pods)
    in_group = job.scheduling.provider == "kueue" and status.run.recovering
    return bool(in_group and lacking and not stopping)
