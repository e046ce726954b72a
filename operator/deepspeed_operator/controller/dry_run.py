"""Find out what admission makes of a job's pods, without creating any.

Webhooks, LimitRanges, RuntimeClasses and PriorityClasses all change where a pod fits.
"""

import asyncio
import dataclasses
import json
import time
from dataclasses import dataclass, field

from deepspeed_operator.controller import names
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.children.templates import launcher_needs
from deepspeed_operator.controller.creation import CreateError, create, malformed_as_error
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import QUOTA_EXCEEDED
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.controller.shape import Shape, parse_shape
from deepspeed_operator.kube import Body, ClusterError, path

_DEFAULT_SCHEDULER = "default-scheduler"
_SHARE_SECONDS = 2
_RETRY_SECONDS = 8
_VALID_SECONDS = 300
# What the jobs of a sweep differ in. None of it decides where a pod fits.
_PROGRAM_FIELDS = {"train", "command", "args", "deepspeed", "deepspeed_text", "output", "workers"}


def changing_inputs(job: Job) -> object:
    """Return all that a dry run depends on and that can change in a job's life."""
    faults = [(fault.node, fault.suspected) for fault in job.status.run.faults or ()]
    return job.kueue_labels, faults, launcher_needs(job)


@dataclass(frozen=True)
class DryRun:
    """The outcome of a dry run of a job's launcher and one worker."""

    expires: float
    inputs: object
    refusal: Cause | None = None
    worker: Shape = field(default_factory=Shape)
    launcher: Shape = field(default_factory=Shape)
    limit_ranges: list[Body] = field(default_factory=list)
    other_scheduler: bool = False  # the job or the chart names one
    provisional: bool = False  # a full quota hid what admission does to the pods
    gated: bool = False
    kueue_queue: str | None = None  # if Kueue's webhook took the pods

    @classmethod
    def refused(cls, job: Job, cause: Cause) -> "DryRun":
        return cls(time.monotonic() + _RETRY_SECONDS, changing_inputs(job), refusal=cause)

    def expiring_in(self, seconds: float) -> "DryRun":
        return dataclasses.replace(self, expires=time.monotonic() + seconds)


class DryRuns:
    """Runs dry runs. Jobs that differ only in their program, and come together, share one."""

    def __init__(self, api: Api, settings: JobSettings) -> None:
        self._api, self._settings = api, settings
        self._recent: dict[str, asyncio.Task[DryRun]] = {}

    def start(self, job: Job) -> asyncio.Task[DryRun]:
        spec = job.spec.model_dump_json(exclude=_PROGRAM_FIELDS)
        key = repr((job.namespace, spec, job.status.run.images, changing_inputs(job)))
        if key not in self._recent:
            self._recent[key] = asyncio.create_task(self._run(job))
            asyncio.get_running_loop().call_later(_SHARE_SECONDS, self._recent.pop, key)
        return self._recent[key]

    async def _run(self, job: Job) -> DryRun:
        try:
            return await self._admit(job)
        except CreateError as error:
            return DryRun.refused(job, error.cause)

    async def _admit(self, job: Job) -> DryRun:
        limit_ranges = await self._read(path("v1", "LimitRange", job.namespace))
        specs = (body["spec"] for body in limit_ranges.get("items", ()))
        limits = [item for spec in specs for item in spec.get("limits") or ()]
        program = {"train": None, "command": ["true"], "args": None}
        job = dataclasses.replace(job, spec=job.spec.model_copy(update=program))
        status = job.status.with_run(images=job.images(self._settings))
        with malformed_as_error():
            builder = PodBuilder(job, status, self._settings, limits)
            manifests = [builder.manifest(0), builder.manifest(None)]
        admitted = [await self._create(manifest) for manifest in manifests]
        with malformed_as_error():
            worker, launcher = [
                parse_shape(pod or await self._with_priority(_without_nulls(manifest)))
                for pod, manifest in zip(admitted, manifests, strict=True)
            ]
        scheduler = manifests[0]["spec"].get("schedulerName", _DEFAULT_SCHEDULER)
        pod = admitted[0] or manifests[0]
        labels = pod["metadata"]["labels"]
        in_kueue = names.KUEUE_MANAGED_LABEL in labels
        return DryRun(
            time.monotonic() + (_VALID_SECONDS if all(admitted) else _RETRY_SECONDS),
            changing_inputs(job),
            worker=worker,
            launcher=launcher,
            limit_ranges=limits,
            provisional=not all(admitted),
            other_scheduler=scheduler != _DEFAULT_SCHEDULER,
            gated=bool(pod["spec"].get("schedulingGates")),
            kueue_queue=labels.get(names.KUEUE_QUEUE_LABEL, "default") if in_kueue else None,
        )

    async def _create(self, manifest: Body) -> Body | None:
        """Return the pod as it would be admitted, or None if only a full quota is in its way."""
        role = manifest["metadata"]["labels"][names.ROLE_LABEL]
        metadata = manifest["metadata"] | {"name": f"dsjob-dry-run-{role}"}
        try:
            return await create(self._api, manifest | {"metadata": metadata}, dryRun="All")
        except CreateError as error:
            if error.cause.reason != QUOTA_EXCEEDED:
                raise
            return None

    async def _with_priority(self, manifest: Body) -> Body:
        """Return the pod with the priority that admission would give it."""
        name = manifest["spec"].get("priorityClassName")
        found = name and await self._read(path("scheduling.k8s.io/v1", "PriorityClass", None, name))
        if not found:
            return manifest
        priority = {"priority": found["value"], "preemptionPolicy": found.get("preemptionPolicy")}
        return manifest | {"spec": manifest["spec"] | priority}

    async def _read(self, location: str) -> Body:
        """Return an object or a list, or {} if it is missing or forbidden."""
        try:
            return await self._api.call("GET", location)
        except ClusterError as error:
            if error.code not in (403, 404):
                raise
            return {}


def _without_nulls(manifest: Body) -> Body:
    """Return a manifest as the API server reads it, to which a null is a missing field."""
    cleaned: Body = json.loads(
        json.dumps(manifest),
        object_hook=lambda fields: {name: v for name, v in fields.items() if v is not None},
    )
    return cleaned
