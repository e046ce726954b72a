"""What Volcano, scheduler-plugins and Kueue each need to admit all of a job's pods or none."""

from collections import Counter

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.status import Run
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children import common
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.shape import format_amount, parse_shape

KUEUE_VERSION = "kueue.x-k8s.io/v1beta2"
POD_GROUP_VERSIONS = {
    "volcano": "scheduling.volcano.sh/v1beta1",
    "coscheduling": "scheduling.x-k8s.io/v1alpha1",
}
# The names that their charts use. A pod template can override them.
_SCHEDULERS = {"volcano": "volcano", "coscheduling": "scheduler-plugins-scheduler"}


def pod_patch(job: Job) -> Opaque:
    """Return the patch that sets a pod's scheduler and priority class."""
    spec = {
        "schedulerName": _SCHEDULERS.get(job.scheduling.provider or ""),
        "priorityClassName": job.scheduling.priority_class_name,
    }
    return {"spec": {field: value for field, value in spec.items() if value}}


def kueue_group(job: Job, run: Run) -> str:
    """Return the name of the job's current pod group, which is also that of its Workload."""
    return names.group_name(job.name, job.uid, run.oldest_generation)


def membership(job: Job, run: Run, role: str) -> Opaque:
    """Return the labels and annotations that put a pod in its group."""
    match job.scheduling.provider:
        case "volcano":
            return {"annotations": {"scheduling.k8s.io/group-name": common.support_name(job)}}
        case "coscheduling":
            return {"labels": {"scheduling.x-k8s.io/pod-group": common.support_name(job)}}
        case "kueue":
            # The group is not retriable, so Kueue releases the quota and its finalizers once all
            # the pods have ended, however they end, even while the operator is down.
            return {
                "labels": job.kueue_labels | {names.KUEUE_GROUP_LABEL: kueue_group(job, run)},
                "annotations": {
                    "kueue.x-k8s.io/pod-group-total-count": str(job.spec.workers + 1),
                    "kueue.x-k8s.io/retriable-in-group": "false",
                    # Otherwise a replacement with another node affinity would be a new role.
                    names.KUEUE_ROLE_ANNOTATION: role,
                },
            }
    return {}


def pod_group(job: Job, launcher: Opaque, worker: Opaque, survivors: int = 0) -> Opaque | None:
    """Return the job's PodGroup, or None if its provider uses none.

    Its resources leave out the `survivors`: the workers that it already has.
    """
    scheduling = job.scheduling
    if scheduling.provider not in POD_GROUP_VERSIONS:
        return None
    workers = job.spec.min_workers or job.spec.workers
    total: Counter[str] = Counter()
    for template, count in ((launcher, 1), (worker, max(0, workers - survivors))):
        requests = parse_shape(template).requests
        total.update({name: amount * count for name, amount in requests.items() if name != "pods"})
    spec = {
        "minMember": workers + 1,
        "minResources": {name: format_amount(amount) for name, amount in total.items()},
    }
    if scheduling.provider == "volcano":
        extras = {"queue": scheduling.queue, "priorityClassName": scheduling.priority_class_name}
        spec |= {field: value for field, value in extras.items() if value}
    return {
        "apiVersion": POD_GROUP_VERSIONS[scheduling.provider],
        "kind": "PodGroup",
        "metadata": common.metadata(job, common.support_name(job)),
        "spec": spec,
    }
