"""The ports, metadata and names that a job's objects share."""

from deepspeed_operator.api import resource
from deepspeed_operator.api.pod import Opaque
from deepspeed_operator.controller import names
from deepspeed_operator.controller.job import Job

# Below the kernel's ephemeral range, which a hostNetwork pod shares with the entire node.
CHANNEL_PORT = 29410
REPORT_PORT = 29411
METRICS_PORT = 29412


def metadata(job: Job, name: str) -> Opaque:
    """Return the metadata of an object that the job owns."""
    owner = {
        "apiVersion": resource.API_VERSION,
        "kind": resource.KIND,
        "name": job.name,
        "uid": job.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    return {
        "name": name,
        "namespace": job.namespace,
        "labels": {names.JOB_LABEL: names.job_label(job.name), names.UID_LABEL: job.uid},
        "ownerReferences": [owner],
    }


def support_name(job: Job) -> str:
    """Return the name of the job's Service, Secret, NetworkPolicy and PodGroup."""
    return names.child_name(job.name, job.uid)
