"""The operator's parsed view of a DeepSpeedJob."""

import contextlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from deepspeed_operator.api.policy import RunPolicy, Scheduling
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import Status
from deepspeed_trainer.config.base import format_errors

KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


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
    queue_label: str | None
    status: Status

    @property
    def policy(self) -> RunPolicy:
        return self.spec.run_policy

    @property
    def scheduling(self) -> Scheduling:
        """spec.scheduling, with Kueue's queue-name label applied."""
        raw = self.spec.scheduling
        if self.queue_label and raw.provider in (None, "kueue"):
            queue = raw.queue or self.queue_label
            return raw.model_copy(update={"provider": "kueue", "queue": queue})
        return raw


def parse_job(body: dict[str, Any], cached: Job | None = None) -> Job:
    """Parse a job, reusing the spec of `cached` if the generation is unchanged."""
    metadata = body["metadata"]
    status = Status.model_validate(body.get("status", {}))
    if cached and cached.generation == metadata["generation"]:
        spec, problems = cached.spec, cached.problems
    else:
        spec, problems = _parse_spec(body["spec"], status.run.first_workers)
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
        queue_label=metadata.get("labels", {}).get(KUEUE_QUEUE_LABEL),
        status=status,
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
