"""A job's supporting objects: a Secret, a Service, a NetworkPolicy and perhaps a PodGroup."""

from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children import common, gang_scheduling
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.settings import NetworkPolicySettings
from deepspeed_operator.job_files import job_files

_NETWORKING = "networking.k8s.io/v1"


def support_objects(job: Job, pods: PodBuilder, network: NetworkPolicySettings) -> list[Opaque]:
    job_selector = {names.UID_LABEL: job.uid}
    secret = {"immutable": True, "stringData": job_files(job.spec)}
    # With a cluster IP, the name resolves before the launcher exists and stays valid when it is
    # replaced, so no cached DNS answer can delay a start.
    service = {
        "selector": {**job_selector, names.ROLE_LABEL: "launcher"},
        "ports": [{"name": "tcp-channel", "port": common.CHANNEL_PORT}],
        "publishNotReadyAddresses": True,
    }
    objects = [
        _object(job, "v1", "Secret") | secret,
        _object(job, "v1", "Service") | {"spec": service},
    ]
    # A pod on the host's network has its node's address, which no pod selector matches.
    host_network = any(t["spec"].get("hostNetwork") for t in (pods.launcher, pods.worker))
    if network.enabled and not host_network:
        rules: list[Opaque] = [
            {"from": [{"podSelector": {"matchLabels": job_selector}}]},
            {"from": network.operator, "ports": [{"port": common.REPORT_PORT}]},
        ]
        if network.scrapers:  # an empty list would admit everyone
            rules.append({"from": network.scrapers, "ports": [{"port": common.METRICS_PORT}]})
        policy = {
            "podSelector": {"matchLabels": job_selector},
            "policyTypes": ["Ingress"],
            "ingress": rules,
        }
        objects.append(_object(job, _NETWORKING, "NetworkPolicy") | {"spec": policy})
    if group := gang_scheduling.pod_group(job, pods.launcher, pods.worker):
        objects.append(group)
    return objects


def support_references(job: Job) -> list[Opaque]:
    """Return the kind and name of each supporting object that may exist, for deleting it."""
    kinds = [("v1", "Secret"), ("v1", "Service"), (_NETWORKING, "NetworkPolicy")]
    if version := gang_scheduling.POD_GROUP_VERSIONS.get(job.scheduling.provider or ""):
        kinds.append((version, "PodGroup"))
    return [_object(job, *kind) for kind in kinds]


def _object(job: Job, version: str, kind: str) -> Opaque:
    metadata = common.metadata(job, common.support_name(job))
    return {"apiVersion": version, "kind": kind, "metadata": metadata}
