"""The objects to delete and create for a job's next status."""

from dataclasses import dataclass, field
from datetime import datetime

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.children.gang_scheduling import kueue_group
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods, Observed, Slot
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies import (
    cleanup,
    kueue,
    queueing,
)
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import codec


@dataclass
class Decision:
    """The next status, and the actions to take once it is stored."""

    status: Status
    events: list[Notice] = field(default_factory=list)
    delete_pods: list[Pod] = field(default_factory=list)
    create_support: bool = False
    delete_workloads: list[str] = field(default_factory=list)
    renew_group: bool = False
    group_survivors: int | None = None  # the workers to leave out of the PodGroup's resources
    create_pods: list[Slot] = field(default_factory=list)
    update_limits: tuple[Pod, str] | None = None  # a launcher, and its new annotation
    remove_support: bool = False
    delete_job: bool = False
    wake_at: datetime | None = None


def add_actions(decision: Decision, job: Job, observed: Observed, now: datetime) -> None:
    """Add what to delete and create, so that the job's objects match the decision's status."""
    job_pods = JobPods(observed.pods, job.spec.workers, decision.status.run)
    _add_deletions(decision, job, job_pods, observed, now)
    if not decision.status.idle:
        _add_creations(decision, job, job_pods, observed, now)
        if (launcher := job_pods.launcher) and launcher.alive and launcher.limits:
            limits = codec.dumps(job.policy.limits())
            decision.update_limits = (launcher, limits) if limits != launcher.limits else None


def _add_deletions(
    decision: Decision, job: Job, job_pods: JobPods, observed: Observed, now: datetime
) -> None:
    status = decision.status
    if status.finished:
        unwanted = cleanup.pods_to_remove(job.spec, status, observed.pods, now)
        decision.delete_job = bool((due := cleanup.expiry(job.policy, status)) and due <= now)
    else:
        unwanted = list(observed.pods) if status.idle else job_pods.stale_pods
        if job.scheduling.provider == "kueue":
            unwanted = [
                pod for pod in unwanted if not kueue.keeps_group_alive(pod, job_pods, status)
            ]
    decision.delete_pods = [pod for pod in unwanted if not pod.deletion_time]
    group = None if status.idle else kueue_group(job, status.run)
    decision.delete_workloads = kueue.stuck_groups(observed.pods, group, now)

    if status.idle:
        # The NetworkPolicy must protect the ranks while they save a checkpoint.
        ranks_stopped = not any(pod.may_run_ranks(now) for pod in observed.pods)
        decision.remove_support = ranks_stopped and not status.run.released


def _add_creations(
    decision: Decision, job: Job, job_pods: JobPods, observed: Observed, now: datetime
) -> None:
    status = decision.status
    if status.run.pods_started:
        decision.create_pods = _standby_workers(status, job_pods, now)
        replaced = status.run.generation > status.run.oldest_generation
        if job.scheduling.provider == "volcano" and replaced and not job.status.run.pods_started:
            decision.group_survivors = 0
    elif not status.run.not_before:
        missing = _missing_pods(job, status, job_pods, now)
        decision.create_pods = queueing.allowed_pods(job, missing, job_pods, observed)
        # Never create these twice: a full quota would reject them before noticing that they exist.
        supported = observed.supported or status.run.supported or job_pods.current
        decision.create_support = bool(decision.create_pods) and not supported
        resized = status.run.generation > 1 and not (job_pods.current or job.spec.min_workers)
        decision.renew_group = bool(decision.create_pods and supported and resized)
        # To admit a group again, Volcano adds its minResources to what its survivors hold.
        if job.scheduling.provider == "volcano" and decision.create_pods and supported:
            decision.group_survivors = sum(bool(pod.node) for pod in job_pods.workers)


def _missing_pods(job: Job, status: Status, job_pods: JobPods, now: datetime) -> list[Slot]:
    """Return the pods that a starting generation lacks, unless earlier pods are in their way."""
    stale, missing = job_pods.stale_pods, job_pods.missing
    if job.scheduling.provider == "kueue":
        stale = [pod for pod in stale if not kueue.keeps_group_alive(pod, job_pods, status)]
        missing = kueue.replaceable(job_pods, status)
    # New ranks must not look for a checkpoint while the old ones are still writing it.
    if any(pod.may_run_ranks(now) for pod in stale):
        return []
    # The launcher goes first, so that it fits even if the quota can't take every worker.
    return sorted(missing, key=lambda slot: slot is not None) if job_pods.workers else missing


def _standby_workers(status: Status, job_pods: JobPods, now: datetime) -> list[Slot]:
    """Return the missing standby workers whose names are free again."""
    if status.run.standby_at and now < status.run.standby_at:
        return []
    taken = {pod.worker for pod in job_pods.stale_pods if pod.generation == status.run.generation}
    return [slot for slot in job_pods.missing if slot not in {*taken, *job_pods.required}]
