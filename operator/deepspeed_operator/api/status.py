"""`status`: what the operator knows. It keeps nothing elsewhere, so a restart loses nothing."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from deepspeed_trainer.config.base import Model

Phase = Literal[
    "Queued", "Pending", "Starting", "Running", "Restarting", "Suspended", "Succeeded", "Failed"
]


class StatusModel(Model):
    model_config = ConfigDict(extra="ignore", strict=False)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Condition(StatusModel):
    """A standard Kubernetes condition."""

    type: str
    """Running, Suspended, Succeeded or Failed."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str
    """Why, in a word."""
    message: str
    """Why, in a sentence."""
    last_transition_time: datetime
    """When its status last changed."""
    observed_generation: int | None = None
    """The metadata.generation that it speaks of."""


class Figures(StatusModel):
    loss: float | None = None
    """The last step's loss."""
    validation_loss: float | None = None
    """The last validation's loss."""
    tflops: float | None = None
    """Model TFLOPS, summed over the ranks."""
    samples_per_second: float | None = None
    """Throughput, summed over the ranks."""


class Progress(Figures):
    """The latest step, a few seconds late."""

    step: int
    """Steps finished."""
    total_steps: int | None = None
    """The step at which the job stops, where that is known."""
    memory_bytes: int | None = None
    """The most that a rank has needed of its GPU, or that one without a GPU holds of the host's."""
    kept_seconds: float | None = None
    """Time in steps, not counting those that a fault undid."""
    first_step: int | None = None
    """For a command: the step from which keptSeconds counts."""
    slow_rank: int | None = None
    """A rank that is steadily slower than its peers."""
    slow_ratio: float | None = None
    """How many times their time it takes."""


class Result(Figures):
    """What a job that succeeded has left. Its rates are medians over the steps."""

    output: str
    """The run's folder, as the workers saw it."""
    steps: int | None = None
    """Steps finished."""
    reason: str | None = None
    """Why training ended: BudgetSpent or NoImprovement."""


class LastFailure(StatusModel):
    """The latest failure, whether it was tried again or not."""

    reason: str
    """The cause, in a word."""
    message: str
    """The cause, in a sentence."""
    rank: int | None = None
    """The rank that failed."""
    exit_code: int | None = None
    """Its exit code, or its pod's."""
    pod: str | None = None
    """Where it ran."""
    node: str | None = None
    """Where that pod ran."""
    log_tail: str | None = None
    """Its last lines of output."""


class Images(StatusModel):
    """Pinned at the first start, so that an upgrade never mixes versions inside a job."""

    job: str
    """What the launcher and the workers run."""
    runtime: str
    """What brings them the launcher's and the agent's code."""


class Run(StatusModel):
    """The operator's own bookkeeping. Programs should not rely on it."""

    generation: int = 1
    """Each generation has a launcher of its own."""
    oldest_generation: int = 1
    """Workers made before this generation are no longer wanted."""
    pods_started: bool = False
    """Every pod of this generation has run, so one that is missing now is lost."""
    images: Images | None = None
    first_workers: int | None = None
    """spec.workers when the job began."""
    workers: int | None = None
    """spec.workers when this generation began."""
    members: list[int] | None = None
    """The workers that this generation uses, if not all."""
    unfit_since: datetime | None = None
    """Since when an elastic job's running workers have not been those that it uses."""
    standby_at: datetime | None = None
    """No worker that it does not use is made again until this time."""
    condemned: list[str] | None = None
    """The uids of pods that we gave up on while they still looked alive."""
    attempts: int = 0
    """Attempts begun."""
    retries_spent: int = 0
    """Failures counted against backoffLimit."""
    repeats: int = 0
    """Pods lost in a row for one reason, with no progress between."""
    lost_at_step: int | None = None
    """The furthest step at which one was lost."""
    notices_seen: int = 0
    """This launcher's notices that have become Events."""
    setbacks: int = 0
    """Generations given up since the job last ran."""
    not_before: datetime | None = None
    """No pod is made until this time."""
    holding_since: datetime | None = None
    """Since when the job has had room for only some of its workers."""
    waiting_since: datetime | None = None
    """Since when the start deadline has been running."""
    active_since: datetime | None = None
    """Since when the active deadline has been running."""
    active_seconds: int = 0
    """What it had counted before that."""
    held_since: datetime | None = None
    """Since when it has had running workers."""
    held_seconds: int = 0
    """For how long it had them before that."""
    supported: bool = False
    """An earlier generation left the job's Service, Secret, NetworkPolicy and PodGroup."""
    released: bool = False
    """They are gone."""


class Status(StatusModel):
    """What has become of the job."""

    phase: Phase | None = None
    """Where the job is in its life. Succeeded and Failed are final."""
    reason: str = ""
    """Why it is in this phase, in a word."""
    message: str = ""
    """Why it is in this phase, in a sentence."""
    conditions: list[Condition] = Field(
        [],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """For `kubectl wait --for=condition=Succeeded`."""
    observed_generation: int | None = None
    """The metadata.generation that this status speaks of."""
    workers: int = 0
    """Workers that are running now."""
    progress: Progress | None = None
    restarts: int = 0
    """Times that the ranks were started again after a fault."""
    restarts_by_reason: dict[str, int] | None = None
    """The same, by the fault's reason."""
    goodput: float | None = None
    """The time in steps that were kept, over the time with running workers."""
    last_failure: LastFailure | None = None
    result: Result | None = None
    start_time: datetime | None = None
    """When the ranks first ran."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    run: Run = Run()

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    def in_phase(self, phase: Phase, reason: str, message: str) -> "Status":
        return self.but(phase=phase, reason=reason, message=message)

    def with_run(self, **changes: Any) -> "Status":
        return self.but(run=self.run.but(**changes))
