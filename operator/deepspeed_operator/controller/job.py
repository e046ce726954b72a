"""The operator's parsed view of a DeepSpeedJob."""

import contextlib
import posixpath
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from deepspeed_operator.api.policy import RunPolicy, Scheduling
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import DEACTIVATED, Images, Status
from deepspeed_operator.controller.names import CLEAR_NODES_ANNOTATION, KUEUE_QUEUE_LABEL
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.job_files import STORAGE_DIR, output_dir
from deepspeed_trainer.config.base import format_errors

_KUEUE_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
_KUEUE_DEADLINE_LABEL = "kueue.x-k8s.io/max-exec-time-seconds"


@dataclass(frozen=True, slots=True)
class Job:
    """A DeepSpeedJob with its spec validated."""

    namespace: str
    name: str
    uid: str
    version: int
    generation: int  # metadata.generation, not the generation of pods in status.run
    created: datetime
    deleting: bool
    spec: Spec
    problems: tuple[str, ...]  # if there are any, `spec` is a placeholder except for its runPolicy
    labels: dict[str, str]
    status: Status
    clear_request: str | None = None  # each new value clears status.avoidedNodes

    @property
    def policy(self) -> RunPolicy:
        return self.spec.run_policy

    @property
    def scheduling(self) -> Scheduling:
        """spec.scheduling, with Kueue's queue-name label or default LocalQueue applied."""
        raw = self.spec.scheduling
        queue = self.labels.get(KUEUE_QUEUE_LABEL) or self.status.run.kueue_queue
        if queue and raw.provider in (None, "kueue"):
            return raw.model_copy(update={"provider": "kueue", "queue": raw.queue or queue})
        return raw

    @property
    def kueue_labels(self) -> dict[str, str]:
        """The labels that tell Kueue where and how to queue the job's pods."""
        scheduling = self.scheduling
        if scheduling.provider != "kueue":
            return {}
        labels = {KUEUE_QUEUE_LABEL: scheduling.queue or "default"}
        if priority := self.labels.get(_KUEUE_PRIORITY_LABEL):
            labels[_KUEUE_PRIORITY_LABEL] = priority
        return labels

    @property
    def active_deadline_seconds(self) -> int | None:
        """runPolicy's deadline, or Kueue's max-exec-time-seconds label if that is shorter.

        Kueue's own count would start again with each new group.
        """
        label = self.labels.get(_KUEUE_DEADLINE_LABEL, "")
        limits = (self.policy.active_deadline_seconds, label.isdecimal() and int(label[:10]))
        return min(filter(None, limits), default=None)

    @property
    def deactivated(self) -> bool:
        """Whether Kueue has deactivated the job, and its spec has not been edited since."""
        status = self.status
        return status.reason == DEACTIVATED and status.observed_generation == self.generation

    @property
    def output(self) -> tuple[str, str]:
        """The claim and the run directory, as in `Pod.output`."""
        if self.spec.output_url:
            return "", self.spec.output_url
        claim = self.spec.storage.claim_name if self.spec.storage else ""
        return claim, posixpath.normpath(output_dir(self.spec, self.name, STORAGE_DIR))

    def images(self, settings: JobSettings) -> Images:
        """Return the images that were pinned at the job's first start, or those to pin."""
        preset = settings.presets.get(self.spec.preset or "")
        image = self.spec.image or (preset and preset.image) or settings.image
        return self.status.run.images or Images(job=image, runtime=settings.runtime_image)


def parse_job(body: dict[str, Any], cached: Job | None = None) -> Job:
    """Parse a job, reusing the spec of `cached` if the generation is unchanged."""
    metadata = body["metadata"]
    status = Status.model_validate(body.get("status", {}))
    if cached and cached.generation == metadata["generation"]:
        spec, problems = cached.spec, cached.problems
    else:
        spec, problems = _parse_spec(body["spec"], status.run.first_workers)
    clear_request = metadata.get("annotations", {}).get(CLEAR_NODES_ANNOTATION)
    return Job(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        version=int(metadata["resourceVersion"]),
        generation=metadata["generation"],
        created=datetime.fromisoformat(metadata["creationTimestamp"]),
        deleting="deletionTimestamp" in metadata,
        spec=spec,
        problems=problems,
        labels=metadata.get("labels", {}),
        status=status,
        clear_request=clear_request and clear_request[:100],
    )


def _parse_spec(raw: dict[str, Any], first_workers: int | None) -> tuple[Spec, tuple[str, ...]]:
    try:
        if not first_workers:
            return Spec.model_validate(raw), ()
        # A DeepSpeed config's batch sizes are validated against the job's initial size.
        spec = Spec.model_validate(raw | {"workers": first_workers})
        return spec.model_copy(update={"workers": raw.get("workers", 1)}), ()
    except ValidationError as error:
        policy = RunPolicy()
        with contextlib.suppress(ValidationError):  # an invalid job's TTL still applies
            policy = RunPolicy.model_validate(raw.get("runPolicy", {}))
        return Spec.model_construct(run_policy=policy), tuple(format_errors(error, Spec, "spec"))
