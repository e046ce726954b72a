"""Node affinity that keeps pods off faulty nodes, and the launcher off spot nodes."""

from collections.abc import Sequence

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_operator.controller.settings import BadNodeSettings

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SPOT_LABELS = {
    "karpenter.sh/capacity-type": "spot",
    "eks.amazonaws.com/capacityType": "SPOT",
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "kubernetes.azure.com/scalesetpriority": "spot",
}


def excluded_nodes(status: Status, settings: BadNodeSettings) -> list[str]:
    """Return the nodes on which the job's workers must not run."""
    faults = status.run.faults or ()
    return [fault.node for fault in faults if settings.exclude and not fault.suspected]


def avoiding(
    template: Opaque, excluded: Sequence[str], own: Sequence[str], of_others: Sequence[str]
) -> Opaque:
    """Return a pod template that excludes some nodes, and prefers others to these lists of nodes.

    `own` are the nodes that the job avoids, and `of_others` those that any job does.
    """
    if template["spec"].get("nodeName"):  # its kubelet would reject the pod
        return template
    if excluded:
        given = _affinity(template).get(_REQUIRED, {}).get("nodeSelectorTerms") or [{}]
        terms = [  # a node may match any one of them
            term | {"matchFields": [*term.get("matchFields", ()), *_not_on(excluded)]}
            for term in given
        ]
        template = _with_affinity(template, {_REQUIRED: {"nodeSelectorTerms": terms}})
    for weight, nodes in ((100, own), (50, of_others)):
        if nodes:
            template = _preferring(template, weight, {"matchFields": _not_on(nodes)})
    return template


def avoiding_spot_nodes(template: Opaque) -> Opaque:
    not_spot = [
        {"key": label, "operator": "NotIn", "values": [value]}
        for label, value in _SPOT_LABELS.items()
    ]
    return _preferring(template, 100, {"matchExpressions": not_spot})


def _not_on(nodes: Sequence[str]) -> list[Opaque]:
    # A requirement on a field may have only one value.
    return [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]


def _preferring(template: Opaque, weight: int, term: Opaque) -> Opaque:
    given = _affinity(template).get(_PREFERRED, ())
    return _with_affinity(template, {_PREFERRED: [*given, {"weight": weight, "preference": term}]})


def _affinity(template: Opaque) -> Opaque:
    affinity: Opaque = template["spec"].get("affinity", {}).get("nodeAffinity", {})
    return affinity


def _with_affinity(template: Opaque, fields: Opaque) -> Opaque:
    merged: Opaque = merge(template, {"spec": {"affinity": {"nodeAffinity": fields}}})
    return merged
