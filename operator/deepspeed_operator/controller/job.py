"""A DeepSpeedJob as the operator holds it."""

import contextlib
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pydantic import ValidationError

from deepspeed_operator.api.policy import RunPolicy, Scheduling
from deepspeed_operator.api.spec import Spec
from deepspeed_operator.api.status import Status
from deepspeed_trainer.config.base import explain

KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


@dataclass(frozen=True, slots=True)
class Job:
    namespace: str
    name: str
    uid: str
    version: int
    generation: int  # of its spec, which is Kubernetes' word; ours is in status.run
    created: datetime
    deleting: bool
    spec: Spec
    problems: tuple[str, ...]  # if there are any, all of `spec` but its runPolicy is a placeholder
    labelled_queue: str | None
    status: Status

    @property
    def policy(self) -> RunPolicy:
        return self.spec.run_policy

    @property
    def scheduling(self) -> Scheduling:
        given = self.spec.scheduling
        if self.labelled_queue and given.provider in (None, "kueue"):
            queue = given.queue or self.labelled_queue
            return given.model_copy(update={"provider": "kueue", "queue": queue})
        return given


def parse_job(body: dict[str, Any], earlier: Job | None = None) -> Job:
    metadata = body["metadata"]
    status = Status.model_validate(body.get("status", {}))
    if earlier and earlier.generation == metadata["generation"]:
        spec, problems = earlier.spec, earlier.problems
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
        labelled_queue=metadata.get("labels", {}).get(KUEUE_QUEUE_LABEL),
        status=status,
    )


def _parse_spec(given: dict[str, Any], first_workers: int | None) -> tuple[Spec, tuple[str, ...]]:
    try:
        if not first_workers:
            return Spec.model_validate(given), ()
        # A DeepSpeed config's batch sizes are read for the size that the job began with.
        spec = Spec.model_validate(given | {"workers": first_workers})
        return spec.model_copy(update={"workers": given.get("workers", 1)}), ()
    except ValidationError as error:
        policy = RunPolicy()
        with contextlib.suppress(ValidationError):  # an invalid job still has its time to live
            policy = RunPolicy.model_validate(given.get("runPolicy", {}))
        return Spec.model_construct(run_policy=policy), tuple(explain(error, Spec, "spec"))
