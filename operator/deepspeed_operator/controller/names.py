"""The names and labels of a job's objects. Any job name gives valid ones."""

import base64
import hashlib

JOB_LABEL = "dsjob.io/job"
UID_LABEL = "dsjob.io/job-uid"
ROLE_LABEL = "dsjob.io/role"
WORKER_LABEL = "dsjob.io/worker"
GENERATION_LABEL = "dsjob.io/generation"

_LONGEST = 63  # a label's value, a host name, a Service's name
_DIGEST = 7
_STEM = _LONGEST - len("-worker-2047-") - _DIGEST


def job_label(name: str) -> str:
    return name if len(name) <= _LONGEST else f"{_stem(name)}-{_digest(name)}"


def child_name(name: str, uid: str) -> str:
    """With the uid in it, an object that already has this name is this job's own, and a job that
    is deleted and applied again never meets its forerunner's."""
    return f"{_stem(name)}-{_digest(uid)}"


def pod_name(name: str, uid: str, worker: int | None, generation: int) -> str:
    role = "launcher" if worker is None else f"worker-{worker}"
    return f"{_stem(name)}-{role}-{_digest(f'{uid}/{generation}')}"


def group_name(name: str, uid: str, generation: int) -> str:
    return child_name(name, f"{uid}/{generation}")


def _stem(name: str) -> str:
    lettered = name if name[0].isalpha() else f"j{name}"  # a Service's name begins with a letter
    return lettered.replace(".", "-")[:_STEM].rstrip("-")


def _digest(text: str) -> str:
    return base64.b32encode(hashlib.sha256(text.encode()).digest())[:_DIGEST].decode().lower()
