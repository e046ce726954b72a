"""The names and labels of a job's objects. Any job name gives valid ones."""

import base64
import hashlib

JOB_LABEL = "dsjob.io/job"
UID_LABEL = "dsjob.io/job-uid"
ROLE_LABEL = "dsjob.io/role"
WORKER_LABEL = "dsjob.io/worker"
GENERATION_LABEL = "dsjob.io/generation"
LIMITS_ANNOTATION = "dsjob.io/limits"  # of the launcher
CLEAR_NODES_ANNOTATION = "dsjob.io/clear-avoided-nodes"  # of a job
KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KUEUE_GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
KUEUE_MANAGED_LABEL = "kueue.x-k8s.io/managed"
KUEUE_ROLE_ANNOTATION = "kueue.x-k8s.io/role-hash"
STORAGE_VOLUME = "dsjob-storage"

_MAX_LENGTH = 63  # of a label value, a host name or a Service name
_DIGEST_LENGTH = 7
_STEM_LENGTH = _MAX_LENGTH - len("-worker-2047-") - _DIGEST_LENGTH


def job_label(name: str) -> str:
    return name if len(name) <= _MAX_LENGTH else f"{_stem(name)}-{_digest(name)}"


def child_name(name: str, uid: str) -> str:
    """Return the name of an object that a job owns.

    It depends on the UID, so an existing object of this name belongs to this job, and a recreated
    job never collides with its predecessor's objects.
    """
    return f"{_stem(name)}-{_digest(uid)}"


def pod_name(name: str, uid: str, worker: int | None, generation: int) -> str:
    slot = "launcher" if worker is None else f"worker-{worker}"
    return f"{_stem(name)}-{slot}-{_digest(f'{uid}/{generation}')}"


def role(worker: int | None) -> str:
    return "launcher" if worker is None else "worker"


def group_name(name: str, uid: str, generation: int) -> str:
    return child_name(name, f"{uid}/{generation}")


def _stem(name: str) -> str:
    lettered = name if name[0].isalpha() else f"j{name}"  # a Service's name begins with a letter
    return lettered.replace(".", "-")[:_STEM_LENGTH].rstrip("-")


def _digest(text: str) -> str:
    return (
        base64.b32encode(hashlib.sha256(text.encode()).digest())[:_DIGEST_LENGTH].decode().lower()
    )
