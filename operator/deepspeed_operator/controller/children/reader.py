"""What a pod needs from the workers' spec to read the run directory."""

import re
from pathlib import PurePosixPath

from deepspeed_operator.api.pod import MAIN_CONTAINER, Opaque
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.job_files import STORAGE_DIR, output_dir
from dsjob_runtime.wire.urls import is_url

_INHERITED = ("securityContext", "imagePullSecrets", "tolerations", "serviceAccountName")
_SHARED_VOLUMES = {"persistentVolumeClaim", "nfs", "csi"}  # the same in any pod, on any node
_CREDENTIAL_VOLUMES = {"secret", "configMap", "projected", "csi"}
# Variables that say where a store and its credentials are. Any other's value may be a secret.
_SETTING = re.compile(
    r"\w*(ENDPOINT|ENDPOINT_URL|ENDPOINT_URL_S3|REGION|PROFILE|ROLE_ARN|ACCOUNT_NAME|_FILE|_BUNDLE)"
    r"|GOOGLE_APPLICATION_CREDENTIALS|AWS_EC2_METADATA_DISABLED|PATH|PYTHONPATH"
)


def pin_reader(job: Job, status: Status, settings: JobSettings) -> Status:
    """Keep the reader's settings in the status.

    A client can't read the chart's settings, and a suspended job has no pod to copy them from.
    """
    try:
        worker = PodBuilder(job, status, settings).worker["spec"]
        output = output_dir(job.spec, job.name, STORAGE_DIR)
        return status.with_run(reader=reader_settings(worker, output))
    except (AttributeError, LookupError, TypeError, ValueError):
        return status  # the template is malformed, which fails the job when its pods are created


def reader_settings(worker: Opaque, output: str) -> Opaque:
    """Return the part of a worker's pod spec that gives access to `output`, mounted read-only.

    It is empty if no other pod can mount it.
    """
    main = next(c for c in worker["containers"] if c["name"] == MAIN_CONTAINER)
    if is_url(output):
        return _url_settings(worker, main)
    holding = [
        mount
        for mount in main["volumeMounts"]
        if PurePosixPath(output).is_relative_to(str(mount.get("mountPath")))
    ]
    mount: Opaque = max(holding, key=lambda mount: len(mount["mountPath"]), default={})
    volume: Opaque = next((v for v in worker["volumes"] if v.get("name") == mount.get("name")), {})
    if not (kinds := _SHARED_VOLUMES & volume.keys()):
        return {}
    volume = volume | {kind: volume[kind] | {"readOnly": True} for kind in kinds}
    return _settings(worker, main, [volume], [mount])


def _url_settings(worker: Opaque, main: Opaque) -> Opaque:
    """Return the workers' credentials by reference. The client adds the spec's values."""
    volumes = [
        volume
        for volume in worker["volumes"]
        if _CREDENTIAL_VOLUMES & volume.keys() and not volume["name"].startswith("dsjob-")
    ]
    names = {volume["name"] for volume in volumes}
    mounts = [mount for mount in main["volumeMounts"] if mount["name"] in names]
    variables = [
        variable if _is_public(variable) else {"name": variable["name"]}
        for variable in main.get("env", ())
        if not variable["name"].startswith("DSJOB_")
    ]
    return _settings(worker, main, volumes, mounts, env=variables, envFrom=main.get("envFrom", []))


def _is_public(variable: Opaque) -> bool:
    value = str(variable.get("value") or "")
    return not value or (bool(_SETTING.fullmatch(variable["name"])) and not set("@?") & set(value))


def _settings(
    worker: Opaque, main: Opaque, volumes: list[Opaque], mounts: list[Opaque], **fields: object
) -> Opaque:
    user = {k: v for k, v in main.get("securityContext", {}).items() if k.startswith("runAs")}
    container = {"securityContext": user, "volumeMounts": [m | {"readOnly": True} for m in mounts]}
    return {
        **{name: worker[name] for name in _INHERITED if name in worker},
        "containers": [{"name": MAIN_CONTAINER, **container, **fields}],
        "volumes": volumes,
    }
