"""The launcher's and workers' pod templates.

Later layers override earlier ones: the operator's defaults, the chart's podTemplate, the job's
preset, its spec, and its template for that role.
"""

import contextlib
import posixpath
from collections.abc import Sequence
from functools import reduce
from typing import Any

from kubernetes.utils import parse_quantity

from deepspeed_operator.api.pod import CODE_ARCHIVE, MAIN_CONTAINER, Opaque, PodTemplate
from deepspeed_operator.api.status import Images
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children import common, gang_scheduling
from deepspeed_operator.controller.children.limit_ranges import fit_resources, no_devices
from deepspeed_operator.controller.children.strategic_merge import merge
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.job_files import STORAGE_DIR, file_variables, output_dir, rank_command
from dsjob_runtime.wire.plan import ADDRESSES_VARIABLE, NODE_VARIABLE

RUNTIME_DIR = "/dsjob/runtime"
JOB_FILES_DIR = "/dsjob/job"
SCRATCH_DIR = "/dsjob/scratch"
CODE_DIR = "/dsjob/code"
LIMITS_FILE = "/dsjob/limits/limits.json"

_RUNTIME = ["python3", "-I", f"{RUNTIME_DIR}/dsjob_runtime"]
_INIT_CONTAINER = "dsjob-runtime"
_INSTALL = ["python3", "-m", "dsjob_runtime", "install", RUNTIME_DIR]
_RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
_EXTRA_GRACE_SECONDS = 5  # for the agent and the launcher to exit after the ranks


def launcher_template(
    job: Job, images: Images, settings: JobSettings, limit_ranges: Sequence[Opaque]
) -> Opaque:
    preset = settings.preset(job.spec.preset)
    layers = _layers(
        job, settings, preset.launcher_template, from_spec={}, template=job.spec.launcher_template
    )
    folder, file = posixpath.split(LIMITS_FILE)
    container = {
        "command": [*_RUNTIME, "launcher"],
        "ports": [{"name": "report", "containerPort": common.REPORT_PORT}],
        "resources": _launcher_resources(job, layers, limit_ranges),
        "volumeMounts": [{"name": "dsjob-limits", "mountPath": folder, "readOnly": True}],
    }
    # The kubelet keeps this file in step with the annotation.
    annotation = {"fieldPath": f"metadata.annotations['{names.LIMITS_ANNOTATION}']"}
    limits = {"items": [{"path": file, "fieldRef": annotation}]}
    role_defaults = _patch(container, volumes=[{"name": "dsjob-limits", "downwardAPI": limits}])
    # It runs the workers' image, so it needs their pull secrets.
    for workers in (preset.worker_template, job.spec.worker_template):
        if workers and (pull_secrets := (workers.spec or {}).get("imagePullSecrets")):
            role_defaults = merge(role_defaults, {"spec": {"imagePullSecrets": pull_secrets}})
    return _merge_layers([_base(job, images, settings), role_defaults, *layers], limit_ranges)


def launcher_needs(job: Job) -> tuple[Opaque, Opaque]:
    """Return the requests and the limits that suit the launcher of a job of this size."""
    ranks = job.spec.workers * job.spec.ranks_on_a_worker
    size = max(job.spec.workers // 128, ranks // 1024)  # benchmarks/launcher_scale.py measures it
    requests = {"cpu": f"{100 + 25 * min(size, 16)}m", "memory": f"{128 + 48 * size}Mi"}
    return requests, {"cpu": "1", "memory": f"{1 + size // 8}Gi"}


def _launcher_resources(job: Job, layers: list[Opaque], limit_ranges: Sequence[Opaque]) -> Opaque:
    """Return the launcher's default resources. Those that no layer sets fit the LimitRanges."""
    requests, most = launcher_needs(job)
    # A quota or policy that requires limits on the workers requires them on the launcher too.
    worker_limits = (job.spec.resources.limits if job.spec.resources else None) or {}
    limits = {name: amount for name, amount in most.items() if name in worker_limits}
    given = _mapping(main_container(reduce(merge, layers, _patch({}))).get("resources"))
    chosen = {*_mapping(given.get("requests")), *_mapping(given.get("limits"))}
    ceilings = {name: amount for name, amount in most.items() if name not in chosen}
    return fit_resources({"requests": requests, "limits": limits}, ceilings, limit_ranges)


def worker_template(
    job: Job, images: Images, settings: JobSettings, limit_ranges: Sequence[Opaque]
) -> Opaque:
    spec = job.spec
    output = output_dir(spec, job.name, STORAGE_DIR).replace("$", "$$")
    variables = file_variables(spec, JOB_FILES_DIR, STORAGE_DIR, output, SCRATCH_DIR)
    container = {
        # The kubelet expands $(NAME) in the user's command here, as it would in a plain pod.
        "command": [*_RUNTIME, "agent", *rank_command(spec, "python3", JOB_FILES_DIR)],
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "ports": [{"name": "metrics", "containerPort": common.METRICS_PORT}],
        "readinessProbe": {"httpGet": {"path": "/healthz", "port": "metrics"}, "timeoutSeconds": 5},
        "volumeMounts": [
            {"name": "dsjob-shm", "mountPath": "/dev/shm"},
            {"name": names.STORAGE_VOLUME, "mountPath": STORAGE_DIR},
        ],
    }
    claim = spec.storage and {"persistentVolumeClaim": {"claimName": spec.storage.claim_name}}
    volumes = [
        {"name": "dsjob-shm", "emptyDir": {"medium": "Memory", **_shm_limit(job)}},
        {"name": names.STORAGE_VOLUME, **(claim or {"emptyDir": {}})},
    ]
    role_defaults = _patch(container, volumes=volumes)
    if spec.code:
        role_defaults = merge(role_defaults, _code_patch(spec.code.secret_name))
    scrape = {"prometheus.io/scrape": "true", "prometheus.io/port": str(common.METRICS_PORT)}
    role_defaults["metadata"] = {"annotations": scrape if settings.scrape_annotations else {}}

    gpus = {settings.gpu_resource_name: spec.gpus_per_worker} if spec.gpus_per_worker else None
    resources = merge(spec.resources.as_json() if spec.resources else {}, {"limits": gpus or {}})
    requested = {"resources": resources, "volumeMounts": spec.volume_mounts or []}
    if spec.working_dir:
        requested["workingDir"] = spec.working_dir
    from_spec = _patch(requested, volumes=spec.volumes or [])
    preset = settings.preset(spec.preset).worker_template
    layers = _layers(job, settings, preset, from_spec, spec.worker_template)
    return _merge_layers([_base(job, images, settings), role_defaults, *layers], limit_ranges)


def main_container(template: Opaque) -> Opaque:
    container: Opaque = template["spec"]["containers"][0]
    return container


def _layers(
    job: Job,
    settings: JobSettings,
    preset: PodTemplate,
    from_spec: Opaque,
    template: PodTemplate | None,
) -> list[Opaque]:
    """Return the patches that the chart and the job apply to one role's pods."""
    spec = job.spec
    environment = {"env": [v.as_json() for v in spec.env or ()], "envFrom": spec.env_from or []}
    return [
        settings.pod_template.as_patch(),
        preset.as_patch(),
        gang_scheduling.pod_patch(job),
        _patch(environment),
        from_spec,
        template.as_patch() if template else {},
    ]


def _merge_layers(layers: list[Opaque], limit_ranges: Sequence[Opaque]) -> Opaque:
    merged: Opaque = reduce(merge, layers)
    merged = reduce(merge, _implied_patches(merged), merged)
    if unwanted := no_devices(limit_ranges):
        for kind in ("initContainers", "containers"):
            defaults = {"resources": {"limits": unwanted}}
            merged["spec"][kind] = [merge(defaults, each) for each in merged["spec"][kind]]
    return merged


def _base(job: Job, images: Images, settings: JobSettings) -> Opaque:
    runtime = {"name": "dsjob-runtime", "mountPath": RUNTIME_DIR}
    container = {
        "image": images.job,
        "env": [
            {"name": ADDRESSES_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIPs"}}},
            {"name": NODE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "securityContext": _RESTRICTED,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {**runtime, "readOnly": True},
            {"name": "dsjob-job", "mountPath": JOB_FILES_DIR, "readOnly": True},
            {"name": "dsjob-scratch", "mountPath": SCRATCH_DIR},
        ],
    }
    installer = {
        "name": _INIT_CONTAINER,
        "image": images.runtime,
        "command": _INSTALL,
        "securityContext": _RESTRICTED,
        "volumeMounts": [runtime],
    }
    security: Opaque = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    if (user := settings.run_as_user) is not None:
        security |= {"runAsUser": user, "runAsGroup": user, "fsGroup": user}
        # Otherwise each start walks the entire volume.
        security["fsGroupChangePolicy"] = "OnRootMismatch"
    pod = _patch(
        container,
        initContainers=[installer],
        restartPolicy="Never",
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        securityContext=security,
        terminationGracePeriodSeconds=job.policy.grace_period_seconds + _EXTRA_GRACE_SECONDS,
        volumes=[
            {"name": "dsjob-runtime", "emptyDir": {}},
            {"name": "dsjob-job", "secret": {"secretName": common.support_name(job)}},
            {"name": "dsjob-scratch", "emptyDir": {}},
        ],
    )
    pod["metadata"] = {
        # A service mesh's proxy starts late, and blocks the pod IPs that MPI and NCCL use.
        "labels": {"sidecar.istio.io/inject": "false"},
        "annotations": {
            "linkerd.io/inject": "disabled",
            "kubectl.kubernetes.io/default-container": MAIN_CONTAINER,
            "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
            "karpenter.sh/do-not-disrupt": "true",
        },
    }
    return pod


def _code_patch(secret: str) -> Opaque:
    """Return the patch that unpacks spec.code into a writable volume, in the init container."""
    unpacked = {"name": "dsjob-code", "mountPath": CODE_DIR}
    packed = {"name": "dsjob-packed", "mountPath": "/dsjob/packed", "readOnly": True}
    installer = {
        "name": _INIT_CONTAINER,
        "command": [*_INSTALL, f"{packed['mountPath']}/{CODE_ARCHIVE}", CODE_DIR],
        "volumeMounts": [packed, unpacked],
    }
    volumes = [
        {"name": "dsjob-code", "emptyDir": {}},
        {"name": "dsjob-packed", "secret": {"secretName": secret}},
    ]
    container = {"workingDir": CODE_DIR, "volumeMounts": [unpacked]}
    return _patch(container, initContainers=[installer], volumes=volumes)


def _implied_patches(merged: Opaque) -> list[Opaque]:
    """Return patches for the settings that a user's other settings imply."""
    spec, main = merged["spec"], main_container(merged)
    resources = _mapping(main.get("resources"))
    amounts = {kind: _mapping(resources.get(kind)) for kind in ("requests", "limits")}
    # With the same resources, the init container changes neither the pod's QoS class nor its quota.
    init_resources = {k: {n: a[n] for n in ("cpu", "memory") if n in a} for k, a in amounts.items()}
    installer = next(c for c in spec["initContainers"] if c["name"] == _INIT_CONTAINER)
    patches: list[Opaque] = [
        {"spec": {"initContainers": [{"resources": init_resources, **installer}]}}
    ]

    if 0 in (_mapping(part.get("securityContext")).get("runAsUser") for part in (spec, main)):
        patches.append({"spec": {"securityContext": {"runAsNonRoot": None}}})
    if _mapping(main.get("securityContext")).get("privileged"):
        patches.append(_patch({"securityContext": dict.fromkeys(_RESTRICTED)}))
    if spec.get("hostNetwork") and "dnsPolicy" not in spec:
        patches.append({"spec": {"dnsPolicy": "ClusterFirstWithHostNet"}})
    if not resources.get("claims") and not any("/" in name for name in amounts["limits"]):
        # NVIDIA's images would otherwise see every GPU of the node without requesting any.
        hidden = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
        patches.append(_patch({"env": merge(hidden, main.get("env", []), "env")}))
    return patches


def _shm_limit(job: Job) -> Opaque:
    """Return the size limit of /dev/shm: half of the memory limit.

    It counts as the container's memory. With a limit, filling it is an error, not an OOM kill.
    """
    limits = job.spec.resources.limits if job.spec.resources else None
    with contextlib.suppress(KeyError, ValueError, TypeError):  # the API server reports a bad value
        return {"sizeLimit": str(int(parse_quantity((limits or {})["memory"]) / 2))}
    return {}


def _patch(container: Opaque, **spec: Any) -> Opaque:
    return {"spec": {"containers": [{"name": MAIN_CONTAINER, **container}], **spec}}


def _mapping(value: object) -> Opaque:
    return value if isinstance(value, dict) else {}
