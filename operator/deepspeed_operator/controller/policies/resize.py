"""Resize a job when spec.workers is edited, and elastically between minWorkers and workers.

An elastic job keeps a pod for every worker that it wants. The unschedulable ones stay Pending, and
show when capacity returns.
"""

from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods, Observed
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies.generations import next_generation
from deepspeed_operator.controller.policies.pod_failure import usable_workers

RESIZING = "Resizing"
# If the other workers are unschedulable or rejected, there is little to wait for.
_SHORT_WAIT_SECONDS = 5


def resize_after_edit(job: Job, status: Status) -> Status | None:
    """Start a new generation if spec.workers has changed, and otherwise return None."""
    before, wanted = status.run.workers, job.spec.workers
    if before in (None, wanted):
        return None
    # A gang's size is fixed at admission, unless that size is minWorkers.
    provider = job.scheduling.provider
    regroups = provider == "kueue" or (provider and not job.spec.min_workers)
    resized = next_generation(status, keep_workers=not regroups).with_run(workers=wanted)
    if wanted > job.status.workers:  # growing is no reason to pass the queue
        resized = resized.with_run(recovering=False)
    return _resizing(resized, f"spec.workers has changed from {before} to {wanted}")


def fit_to_capacity(
    job: Job,
    status: Status,
    job_pods: JobPods,
    observed: Observed,
    hold_seconds: int,
    now: datetime,
) -> Status:
    """Shrink or grow an elastic job to the workers that are running."""
    if not job.spec.min_workers:
        return status
    # Its node may reject every replacement.
    if any(_is_dead_standby(pod, job_pods) for pod in job_pods.stale_pods):
        status = status.with_run(standby_at=now + timedelta(seconds=hold_seconds))
    ready = usable_workers(job, job_pods)
    in_use = {slot for slot in job_pods.required if slot is not None}
    incomplete = not status.run.pods_started and not job_pods.all_workers_running
    if not (job_pods.launcher and ready and (incomplete or len(ready) > len(in_use))):
        return status.with_run(unfit_since=None)

    # Workers that are still starting are worth waiting for, since each resize restarts the ranks.
    starting = any(not (pod.running or pod.unschedulable) for pod in job_pods.workers)
    starting |= bool(job_pods.missing) and not (observed.create_error or status.run.standby_at)
    wanted, since = job.spec.workers, status.run.unfit_since or now
    wait_seconds = hold_seconds if starting else _SHORT_WAIT_SECONDS
    if len(ready) == wanted:
        wait_seconds = 0
    if now < since + timedelta(seconds=wait_seconds):
        return status.with_run(unfit_since=since)
    members = ready if len(ready) < wanted else None
    resized = next_generation(status, keep_workers=True).with_run(members=members)
    return _resizing(resized, f"Continuing with {len(ready)} of {wanted} workers")


def next_check(status: Status, now: datetime) -> datetime | None:
    """Return when to reconsider a pending resize."""
    if not (since := status.run.unfit_since):
        return None
    return max(since + timedelta(seconds=_SHORT_WAIT_SECONDS), now + timedelta(seconds=1))


def _is_dead_standby(pod: Pod, job_pods: JobPods) -> bool:
    return pod.worker not in job_pods.required and pod.terminal and not pod.deletion_time


def _resizing(status: Status, message: str) -> Status:
    return status.in_phase("Restarting" if status.run.attempts else "Pending", RESIZING, message)
