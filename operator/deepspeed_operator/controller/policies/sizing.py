"""Changing the workers of a job: when its spec is edited, and between minWorkers and workers.

An elastic job keeps a pod for every worker that it wants. Those that find no room wait, and are
how it learns that there is room again.
"""

from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies.losses import next_generation, usable_workers

RESIZING = "Resizing"
# Where the other workers have been turned away, there is little to wait for.
_SHORT_SECONDS = 5


def after_an_edit(job: Job, status: Status) -> Status | None:
    before, wanted = status.run.workers, job.spec.workers
    if before in (None, wanted):
        return None
    # A group's size is fixed when it is admitted, unless it is that of minWorkers.
    regroups = job.scheduling.provider is not None and not job.spec.min_workers
    resized = next_generation(status, keep_workers=not regroups).with_run(workers=wanted)
    return _resizing(resized, f"spec.workers has changed from {before} to {wanted}")


def fit_to_room(
    job: Job, status: Status, crew: Crew, seen: Observed, hold_seconds: int, now: datetime
) -> Status:
    if not job.spec.min_workers:
        return status
    if any(_is_dead_standby(pod, crew) for pod in crew.strangers):  # its node may refuse each one
        status = status.with_run(standby_at=now + timedelta(seconds=hold_seconds))
    ready, in_use = usable_workers(job, crew), {slot for slot in crew.needed if slot is not None}
    lacking = not status.run.pods_started and not crew.all_workers_running
    if not (crew.launcher and ready and (lacking or len(ready) > len(in_use))):
        return status.with_run(unfit_since=None)

    # Others that are on their way are worth a wait, since each change restarts the ranks.
    coming = any(not (pod.running or pod.unschedulable) for pod in crew.workers)
    coming |= bool(crew.vacant) and not (seen.refusal or status.run.standby_at)
    wanted, since = job.spec.workers, status.run.unfit_since or now
    patience = 0 if len(ready) == wanted else hold_seconds if coming else _SHORT_SECONDS
    if now < since + timedelta(seconds=patience):
        return status.with_run(unfit_since=since)
    members = ready if len(ready) < wanted else None
    resized = next_generation(status, keep_workers=True).with_run(members=members)
    return _resizing(resized, f"Going on with {len(ready)} of {wanted} workers")


def next_look(status: Status, now: datetime) -> datetime | None:
    if not (since := status.run.unfit_since):
        return None
    return max(since + timedelta(seconds=_SHORT_SECONDS), now + timedelta(seconds=1))


def _is_dead_standby(pod: Pod, crew: Crew) -> bool:
    return pod.worker not in crew.needed and pod.over and not pod.deleted_by


def _resizing(status: Status, message: str) -> Status:
    return status.in_phase("Restarting" if status.run.attempts else "Pending", RESIZING, message)
