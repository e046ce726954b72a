"""A DeepSpeedJob as the cluster held it at one moment."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from deepspeed_operator.api.status import Figures, Status
from deepspeed_operator.controller import names
from deepspeed_trainer.config.span import Span


@dataclass(frozen=True)
class Job:
    # As JSON, since a job that is invalid, or newer than this client, must still be shown.
    body: dict[str, Any] = field(repr=False)

    def __repr__(self) -> str:
        return f"<Job {self.namespace}/{self.name}: {self.status.phase or 'new'}>"

    @property
    def name(self) -> str:
        return str(self.body["metadata"]["name"])

    @property
    def namespace(self) -> str:
        return str(self.body["metadata"]["namespace"])

    @property
    def uid(self) -> str:
        return str(self.body["metadata"]["uid"])

    @property
    def selector(self) -> str:
        """Of its pods."""
        return f"{names.UID_LABEL}={self.uid}"

    @property
    def created(self) -> datetime:
        return datetime.fromisoformat(self.body["metadata"]["creationTimestamp"])

    @property
    def spec(self) -> dict[str, Any]:
        return dict(self.body["spec"])

    @cached_property
    def status(self) -> Status:
        return Status.model_validate(self.body.get("status", {}))

    @property
    def is_current(self) -> bool:
        """The status speaks of the spec as it is now."""
        generation = self.body["metadata"]["generation"]
        return self.status.finished or self.status.observed_generation == generation

    @property
    def figures(self) -> Figures:
        """The result's, or else the latest step's."""
        known = [part for part in (self.status.progress, self.status.result) if part]
        fields = Figures.model_fields
        latest = {n: v for part in known for n, v in part if n in fields and v is not None}
        return Figures.model_validate(latest, by_name=True)

    @property
    def seconds_left(self) -> float | None:
        """At the pace of its steps so far, or by train.stop.time if that comes first."""
        now = self.status.progress
        if self.status.finished or not now or not now.kept_seconds:
            return None
        ends = []
        if now.total_steps and (steps := now.step - (now.first_step or 0)) > 0:
            ends.append((now.total_steps - now.step) * now.kept_seconds / steps)
        if time := self.spec.get("train", {}).get("stop", {}).get("time"):
            ends.append((Span(time=time).seconds or 0) - now.kept_seconds)
        return max(0, min(ends)) if ends else None

    @property
    def ranks_on_a_worker(self) -> int:
        return int(self.spec.get("ranksPerWorker") or self.spec.get("gpusPerWorker") or 1)

    @property
    def members(self) -> list[int]:
        """The workers, in the order of their ranks."""
        return self.status.run.members or list(range(self.spec.get("workers", 1)))
