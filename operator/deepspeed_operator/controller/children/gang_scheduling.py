"""What Volcano, scheduler-plugins and Kueue each need to admit all of a job's pods or none."""

from collections import Counter
from decimal import Decimal

from kubernetes.utils import parse_quantity

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children import common
from deepspeed_operator.controller.job import KUEUE_QUEUE_LABEL, Job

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


def membership(job: Job, generation: int) -> Opaque:
    """Return the labels and annotations that put a pod in its group."""
    scheduling = job.scheduling
    match scheduling.provider:
        case "volcano":
            return {"annotations": {"scheduling.k8s.io/group-name": common.support_name(job)}}
        case "coscheduling":
            return {"labels": {"scheduling.x-k8s.io/pod-group": common.support_name(job)}}
        case "kueue":
            # Each generation is a separate, non-retriable group. Kueue then releases the quota and
            # its finalizers once the pods end, however they end, even while the operator is down.
            group = names.group_name(job.name, job.uid, generation)
            return {
                "labels": {
                    KUEUE_QUEUE_LABEL: scheduling.queue or "default",
                    "kueue.x-k8s.io/pod-group-name": group,
                },
                "annotations": {
                    "kueue.x-k8s.io/pod-group-total-count": str(job.spec.workers + 1),
                    "kueue.x-k8s.io/retriable-in-group": "false",
                },
            }
    return {}


def pod_group(job: Job, launcher: Opaque, worker: Opaque) -> Opaque | None:
    """Return the job's PodGroup, or None if its provider uses none."""
    scheduling = job.scheduling
    if scheduling.provider not in POD_GROUP_VERSIONS:
        return None
    workers = job.spec.min_workers or job.spec.workers
    total: Counter[str] = Counter()
    for template, count in ((launcher, 1), (worker, workers)):
        for container in template["spec"]["containers"]:
            resources = container.get("resources", {})
            requests = resources.get("limits", {}) | resources.get("requests", {})
            for name, amount in requests.items():
                total[name] += int(parse_quantity(amount) * Decimal(1000)) * count
    spec = {
        "minMember": workers + 1,
        "minResources": {name: _from_milli(amount) for name, amount in total.items()},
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


def _from_milli(amount: int) -> str:
    return f"{amount}m" if amount % 1000 else str(amount // 1000)
