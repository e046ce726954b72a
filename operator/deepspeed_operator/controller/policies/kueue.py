"""Keep a job's Kueue pod group when it loses a pod, and start a new one when that can't work.

A group lasts as long as its workers' generations: it is named after `run.oldest_generation`.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta

from deepspeed_operator.api.status import DEACTIVATED, Status
from deepspeed_operator.controller.children.gang_scheduling import kueue_group
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.names import KUEUE_MANAGED_LABEL, role
from deepspeed_operator.controller.observed import JobPods, Observed, Slot, Workload
from deepspeed_operator.controller.pod import Cause, Pod
from deepspeed_operator.controller.policies.generations import next_generation, suspend
from deepspeed_operator.kube import Body

_MAX_BACKOFF_SECONDS = 3600  # as in Kueue


def parse_workload(body: Body) -> Workload:
    status = body.get("status", {})
    conditions = {(c["type"], c["status"]): c for c in status.get("conditions", ())}
    waiting = conditions.get(("QuotaReserved", "False"))
    requeue_at = status.get("requeueState", {}).get("requeueAt")
    return Workload(
        waiting=Cause(waiting["reason"], waiting["message"][:2000]) if waiting else None,
        finished=("Finished", "True") in conditions,
        requeue_at=datetime.fromisoformat(requeue_at) if requeue_at else None,
    )


def join_default_queue(job: Job, status: Status, observed: Observed) -> Status:
    """Make a group of a job whose pods Kueue would otherwise admit one by one."""
    if job.scheduling.provider or not observed.kueue_queue or any(p.alive for p in observed.pods):
        return status
    return status.with_run(kueue_queue=observed.kueue_queue)


def unmanaged_warning(job: Job, observed: Observed) -> Cause | None:
    unmanaged = any(KUEUE_MANAGED_LABEL not in pod.kueue_labels for pod in observed.pods)
    if job.scheduling.provider != "kueue" or not unmanaged:
        return None
    return Cause(
        "NotManagedByKueue",
        "Kueue did not take the job's pods, so they run outside its queues. Check that it is "
        f"installed with the pod integration, and that it manages the namespace {job.namespace}.",
    )


def regroup_if_needed(
    job: Job, status: Status, observed: Observed, hold_seconds: int, now: datetime
) -> Status:
    """Start a new group if the current one can't take the pods that the job needs."""
    run = status.run
    pods = [pod for pod in observed.pods if pod.generation >= run.oldest_generation]
    group = kueue_group(job, run)
    in_kueue = job.scheduling.provider == "kueue" or any(pod.kueue_group == group for pod in pods)
    if not in_kueue or run.pods_started or status.finished:
        return status
    regrouped = next_generation(status, keep_workers=False)
    if eviction := next((pod.kueue_eviction for pod in pods if pod.kueue_eviction), None):
        return _after_eviction(regrouped, eviction, observed, hold_seconds, now)

    replacing = run.generation > run.oldest_generation
    # Kueue finishes a Workload whose pods have all ended. It deletes the replacement of a pod that
    # still appears to run, as one on a lost node does.
    ended = not any(pod.alive for pod in pods) or (observed.workload and observed.workload.finished)
    # An earlier release left the roles' names to Kueue, and a new pod would match none of them.
    other_roles = any(pod.kueue_role not in (None, role(pod.worker)) for pod in pods)
    if replacing and (ended or other_roles or any(pod.abandoned for pod in pods)):
        return regrouped
    wanted = job.kueue_labels
    relabelled = any(not (wanted and wanted.items() <= p.kueue_labels.items()) for p in pods)
    scheduled = sum(bool(pod.node) for pod in pods) > job.spec.workers
    if relabelled and (replacing or not scheduled):
        return regrouped
    return status


def _after_eviction(
    status: Status, eviction: Cause, observed: Observed, hold_seconds: int, now: datetime
) -> Status:
    """Do what the evicted Workload would do, since it ends with its pods."""
    if DEACTIVATED in eviction.reason:
        return suspend(status, DEACTIVATED, f"Kueue deactivated its Workload: {eviction.message}")
    if "PodsReadyTimeout" in eviction.reason:
        seconds = hold_seconds << min(max(status.run.setbacks - 1, 0), 16)
        own = now + timedelta(seconds=min(seconds, _MAX_BACKOFF_SECONDS))
        asked = observed.workload and observed.workload.requeue_at
        return status.with_run(not_before=max(own, asked or own))
    return status


def keeps_group_alive(pod: Pod, job_pods: JobPods, status: Status) -> bool:
    """Return whether this is the old launcher, and the only live pod until a worker is replaced."""
    in_group = pod.generation >= status.run.oldest_generation
    return in_group and pod.worker is None and pod.alive and not job_pods.workers


def replaceable(job_pods: JobPods, status: Status) -> list[Slot]:
    """Return the missing pods that Kueue would not delete as excess.

    It counts each pod of a role until that pod has ended.
    """
    oldest = status.run.oldest_generation
    ending = [pod for pod in job_pods.stale_pods if pod.generation >= oldest and not pod.terminal]
    if any(pod.worker is not None for pod in ending):
        return []
    return [slot for slot in job_pods.missing if slot is not None or not ending]


def stuck_groups(pods: Sequence[Pod], current: str | None, now: datetime) -> list[str]:
    """Return the earlier groups that hold quota for deleted pods which may never report an end."""
    groups = defaultdict(list)
    for pod in pods:
        if pod.kueue_group and pod.kueue_group != current and not pod.terminal:
            groups[pod.kueue_group].append(pod)
    return [
        name
        for name, members in groups.items()
        if all(pod.deletion_time and not pod.may_run_ranks(now) for pod in members)
    ]
