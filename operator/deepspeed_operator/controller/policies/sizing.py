"""Changing the workers of a job: when its spec is edited, and between minWorkers and workers.

An elastic job keeps a pod for every worker that it wants. Those that find no room wait, and are
how it learns that there is room again.
"""

from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew
from deepspeed_operator.controller.policies.losses import next_generation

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


def fit_to_room(job: Job, status: Status, crew: Crew, hold_seconds: int, now: datetime) -> Status:
    ready = sorted(pod.worker or 0 for pod in crew.workers if pod.running and pod.alive)
    while ready and not job.spec.can_run_on(len(ready)):
        ready.pop()
    in_use, wanted = len(crew.needed) - 1, job.spec.workers
    lacking = not status.run.pods_started and len(ready) < in_use
    if not (job.spec.min_workers and ready and (lacking or len(ready) > in_use)):
        return status.with_run(resize_at=None) if status.run.resize_at else status

    # Others that are on their way are worth a wait, since each change restarts the ranks.
    coming = any(pod.node and not pod.running for pod in crew.workers)
    patience = 0 if len(ready) == wanted else hold_seconds if coming else _SHORT_SECONDS
    due = min(filter(None, [status.run.resize_at, now + timedelta(seconds=patience)]))
    if now < due:
        return status.with_run(resize_at=due)
    members = ready if len(ready) < wanted else None
    resized = next_generation(status, keep_workers=True).with_run(members=members)
    return _resizing(resized, f"Going on with {len(ready)} of {wanted} workers")


def _resizing(status: Status, message: str) -> Status:
    return status.in_phase("Restarting" if status.run.attempts else "Pending", RESIZING, message)
