"""A short-lived pod that reads a job's storage, for when no worker is running."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from deepspeed_operator import kube
from deepspeed_operator.api.pod import MAIN_CONTAINER
from deepspeed_operator.client.connection import Connection
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children.reader import reader_settings
from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_operator.errors import DsjobError
from deepspeed_operator.job_files import STORAGE_DIR
from deepspeed_operator.kube import Body, ClusterError
from dsjob_runtime.wire.urls import is_url

READER_LABEL = "dsjob.io/reader-of"  # and none of the labels by which the operator knows its pods

_LEASE_SECONDS = 60
_START_SECONDS = 120
_PATIENCE_SECONDS = 15
_RESOURCES = {"cpu": "250m", "memory": "128Mi"}
_URL_RESOURCES = {"cpu": "500m", "memory": "512Mi"}  # for fsspec and TLS


def find_settings(connection: Connection, job: Job, output: str) -> Body:
    """Return what a reader takes from the job's workers, or {} if it can't mount `output`."""
    if job.status.run.reader is not None:
        return _with_values(job.status.run.reader, job)
    # An older operator started the job.
    for pod in connection.items("Pod", labelSelector=f"{job.selector},{names.WORKER_LABEL}"):
        return reader_settings(pod["spec"], output)
    volumes, mounts = job.spec.get("volumes", []), job.spec.get("volumeMounts", [])
    if claim := job.spec.get("storage"):
        volumes = [*volumes, {"name": names.STORAGE_VOLUME, "persistentVolumeClaim": claim}]
        mounts = [*mounts, {"name": names.STORAGE_VOLUME, "mountPath": STORAGE_DIR}]
    worker = {
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [{"name": MAIN_CONTAINER, "volumeMounts": mounts}],
        "volumes": volumes,
    }
    template = job.spec.get("workerTemplate", {}).get("spec", {})
    return reader_settings(merge(worker, template), output)


def _with_values(settings: Body, job: Job) -> Body:
    """Fill in the values that the status leaves out, from the spec. Drop those that it lacks."""
    if not (settings and "env" in (main := settings["containers"][0])):
        return settings
    own = {"containers": [{"name": MAIN_CONTAINER, "env": job.spec.get("env", [])}]}
    own = merge(own, job.spec.get("workerTemplate", {}).get("spec", {}))
    given = {variable["name"]: variable for variable in own["containers"][0].get("env", ())}
    variables = [v if v.keys() > {"name"} else given.get(v["name"]) for v in main["env"]]
    return settings | {"containers": [main | {"env": list(filter(None, variables))}]}


def manifest(job: Job, image: str, settings: Body, avoided_nodes: Sequence[str] = ()) -> Body:
    """Return a batch Job, because Kubernetes deletes one after its deadline, unlike a bare pod."""
    labels = {READER_LABEL: names.job_label(job.name), "sidecar.istio.io/inject": "false"}
    resources = _URL_RESOURCES if is_url(job.spec.get("output")) else _RESOURCES
    container = {
        "name": MAIN_CONTAINER,
        "image": image,
        "command": ["python3", "-c", "import signal; signal.pause()"],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {"requests": resources, "limits": resources},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    pod: Body = {
        "containers": [container],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
    }
    if avoided_nodes:  # the scheduler takes a while to notice that a node is lost
        elsewhere = [
            {"key": "metadata.name", "operator": "NotIn", "values": [node]}
            for node in avoided_nodes
        ]
        terms = [{"weight": 100, "preference": {"matchFields": elsewhere}}]
        pod["affinity"] = {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}
        }
    metadata = {"labels": labels, "annotations": {"linkerd.io/inject": "disabled"}}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"generateName": "dsjob-reader-", "labels": labels},
        "spec": {
            "activeDeadlineSeconds": _LEASE_SECONDS,
            "ttlSecondsAfterFinished": 0,
            "backoffLimit": 0,
            "template": {"metadata": metadata, "spec": merge(settings, pod)},
        },
    }


@contextlib.contextmanager
def reader_pod(connection: Connection, body: Body, on_note: Callable[[str], None]) -> Iterator[str]:
    """Create the Job in `body`, and give its pod's name once that runs."""
    collection = kube.path("batch/v1", "Job", connection.namespace)
    created = connection.call("POST", collection, body)["metadata"]
    path, done = f"{collection}/{created['name']}", threading.Event()
    try:
        threading.Thread(
            target=_extend_deadline, args=(connection, path, done), daemon=True
        ).start()
        yield _wait_until_running(connection, created["uid"], on_note)
    finally:
        done.set()
        with contextlib.suppress(ClusterError):  # its deadline removes it then
            connection.call("DELETE", path, kube.delete_options())


def _extend_deadline(connection: Connection, path: str, done: threading.Event) -> None:
    started = time.monotonic()
    while not done.wait(_LEASE_SECONDS / 4):
        deadline = int(time.monotonic() - started) + _LEASE_SECONDS
        with contextlib.suppress(ClusterError):
            connection.call("PATCH", path, {"spec": {"activeDeadlineSeconds": deadline}})


def _wait_until_running(connection: Connection, uid: str, on_note: Callable[[str], None]) -> str:
    started, noted = time.monotonic(), False
    while True:
        pods = connection.items("Pod", labelSelector=f"batch.kubernetes.io/controller-uid={uid}")
        pod = pods[0] if pods else None
        if pod and pod["status"]["phase"] == "Running":
            return str(pod["metadata"]["name"])
        selector = f"type=Warning,involvedObject.uid={pod['metadata']['uid'] if pod else uid}"
        warnings = [e["message"] for e in connection.items("Event", fieldSelector=selector)]
        why = warnings[-1] if warnings else "it is still starting"
        waited = time.monotonic() - started
        # With no pod, the warning is that a quota or a policy refused it.
        if waited > _START_SECONDS or (warnings and not pod):
            raise DsjobError(f"no pod could be started to read the storage: {why}")
        if waited > _PATIENCE_SECONDS and not noted:
            on_note(f"Waiting for a pod that reads the storage: {why}")
            noted = True
        time.sleep(0.3)
