"""`status`: the observed state of a job.

It is the operator's only state, so a restart loses none.
"""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from deepspeed_trainer.config.base import Model

Phase = Literal[
    "Queued", "Pending", "Starting", "Running", "Restarting", "Suspended", "Succeeded", "Failed"
]
DEACTIVATED = "Deactivated"  # the reason of a job that Kueue has suspended


class StatusModel(Model):
    model_config = ConfigDict(extra="ignore", strict=False)

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields replaced."""
        return self.model_copy(update=changes)


class Condition(StatusModel):
    """A standard Kubernetes condition."""

    type: str
    """Running, Suspended, Succeeded or Failed."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """Machine-readable reason for the status."""
    message: str
    """Human-readable explanation of the status."""
    last_transition_time: datetime
    """When the status last changed."""
    observed_generation: int | None = None
    """The metadata.generation that the condition is based on."""


class TrainingMetrics(StatusModel):
    loss: float | None = None
    """The last step's loss."""
    validation_loss: float | None = None
    """The latest validation loss."""
    tflops: float | None = None
    """Model TFLOPS, summed over the ranks."""
    samples_per_second: float | None = None
    """Throughput, summed over the ranks."""


class Progress(TrainingMetrics):
    """Metrics of the latest step. They lag by a few seconds."""

    step: int
    """Number of completed steps."""
    total_steps: int | None = None
    """The step at which training ends, if known."""
    memory_bytes: int | None = None
    """Highest memory use of any rank: peak GPU memory, or host memory if it has no GPU."""
    kept_seconds: float | None = None
    """Time spent in steps, excluding steps lost to a failure."""
    first_step: int | None = None
    """For a command: the step from which keptSeconds counts."""
    slow_rank: int | None = None
    """A straggler: a rank that is consistently slower than its peers."""
    slow_ratio: float | None = None
    """The straggler's time divided by that of its peers."""
    unmeasured: list[str] | None = None
    """For a command: why each figure that is missing can't be measured."""


class Result(TrainingMetrics):
    """The result of a job that succeeded. Rates are medians over its steps."""

    output: str
    """The run directory, as a path on the workers. Empty if the job saved nothing there."""
    steps: int | None = None
    """Number of completed steps."""
    reason: str | None = None
    """Why training ended: BudgetSpent or NoImprovement."""


class LastFailure(StatusModel):
    """The latest failure, whether or not it was retried."""

    reason: str
    """Machine-readable cause of the failure."""
    message: str
    """Human-readable explanation of the failure."""
    rank: int | None = None
    """The rank that failed."""
    exit_code: int | None = None
    """Exit code of the rank or its pod."""
    pod: str | None = None
    """The pod in which it failed."""
    node: str | None = None
    """The node of that pod."""
    log_tail: str | None = None
    """The last lines of its output."""


class Images(StatusModel):
    """Images pinned at the first start, so that an upgrade never mixes versions within a job."""

    job: str
    """Image of the launcher and the workers."""
    runtime: str
    """Image of the init container that installs the launcher and the agent."""


class NodeFault(StatusModel):
    """Why a node is in avoidedNodes."""

    node: str
    """The node's name."""
    time: datetime
    """When a worker was moved away from it."""
    attempt: int
    """The attempt that failed there."""
    suspected: bool = False
    """Whether the cause may still be the program, so that the node is used if no other is free."""


class Run(StatusModel):
    """The operator's internal state. Programs should not rely on it."""

    generation: int = 1
    """The current generation of pods. Each generation has a new launcher."""
    oldest_generation: int = 1
    """Workers created before this generation are stale."""
    pods_started: bool = False
    """Whether every pod of this generation has run, so that a missing pod counts as lost."""
    recovering: bool = False
    """Whether the job was running and is replacing pods, so that it keeps its place in a queue."""
    first_version: int | None = None
    """The job's first resourceVersion, which orders the jobs that were created in one second."""
    kueue_queue: str | None = None
    """The LocalQueue that Kueue gives the pods of a job that names none."""
    images: Images | None = None
    reader: dict[str, Any] | None = None
    """The part of the workers' pod spec that a client's pod needs to read the run directory.
    Empty if none can. Absent if the job was started by a release that stored no logs."""
    first_workers: int | None = None
    """spec.workers when the job first started."""
    workers: int | None = None
    """spec.workers when this generation started."""
    members: list[int] | None = None
    """Indices of the workers that this generation uses, if not all."""
    unfit_since: datetime | None = None
    """Since when an elastic job's running workers have differed from those that it uses."""
    standby_at: datetime | None = None
    """No standby worker is recreated before this time."""
    condemned: list[str] | None = None
    """UIDs of pods that the operator abandoned while they still appeared to be running."""
    replaced: list[str] | None = None
    """UIDs of worker pods that are being replaced, to change their node or their node affinity."""
    faults: list[NodeFault] | None = None
    """The details of avoidedNodes."""
    cleared: str | None = None
    """The last value of the annotation that clears avoidedNodes."""
    history: str | None = None
    """What the launcher has learned about the job's failures, as JSON for its successor."""
    attempts: int = 0
    """Number of attempts started."""
    retries_spent: int = 0
    """Failures counted against backoffLimit."""
    repeats: int = 0
    """Consecutive pod failures with the same reason and no progress in between."""
    lost_at_step: int | None = None
    """The highest step at which a pod failed."""
    notices_seen: int = 0
    """Number of this launcher's notices that have been posted as Events."""
    setbacks: int = 0
    """Generations abandoned since the job was last Running."""
    not_before: datetime | None = None
    """No pod is created before this time."""
    holding_since: datetime | None = None
    """Since when the job has been unable to start in its turn, or with the pods that it holds."""
    stalled_until: datetime | None = None
    """Until this time the job goes behind all others, because it could not start in its turn."""
    stalls: int = 0
    """Turns in a row in which the job could not start."""
    waiting_since: datetime | None = None
    """Since when the start deadline has been running."""
    waited_seconds: int = 0
    """Time counted against the start deadline before waitingSince."""
    active_since: datetime | None = None
    """Since when the active deadline has been running."""
    active_seconds: int = 0
    """Time counted against the active deadline before activeSince."""
    held_since: datetime | None = None
    """Since when the job has had running workers."""
    held_seconds: int = 0
    """Time with running workers before heldSince."""
    supported: bool = False
    """Whether the Service, Secret, NetworkPolicy and PodGroup remain from an earlier generation."""
    released: bool = False
    """Whether the Service, Secret, NetworkPolicy and PodGroup have been deleted."""
    lease: str | None = None
    """The operator's Lease, as namespace/name. While nobody holds it, the status is stale."""
    gpus_counted_at: datetime | None = None
    """The time up to which gpuSeconds counts."""
    gpus_held: int | None = None
    """GPUs that the job's pods held at that time."""
    gpus_busy: int | None = None
    """GPUs on which ranks ran at that time."""
    step_gpu_seconds: float | None = None
    """GPU time in steps that were not lost."""


class Status(StatusModel):
    """The observed state of the job."""

    phase: Phase | None = None
    """The job's phase in its life cycle. Succeeded and Failed are final."""
    reason: str = ""
    """Machine-readable reason for the phase."""
    message: str = ""
    """Human-readable explanation of the phase."""
    conditions: list[Condition] = Field(
        [],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Standard conditions, as used by `kubectl wait --for=condition=Succeeded`."""
    observed_generation: int | None = None
    """The metadata.generation that this status is based on."""
    queue_position: int | None = None
    """For a Queued job with no gang scheduler: its place among the jobs that wait for the same
    resources, from 1."""
    workers: int = 0
    """Number of running workers."""
    progress: Progress | None = None
    restarts: int = 0
    """Number of times that the ranks were restarted after a failure."""
    restarts_by_reason: dict[str, int] | None = None
    """Number of restarts for each failure reason."""
    goodput: float | None = None
    """Time in steps that were not lost to a failure, divided by time with running workers."""
    gpu_seconds: int | None = None
    """GPU time that the job's pods have held. It lags by up to five minutes."""
    idle_gpu_seconds: int | None = None
    """The part of gpuSeconds in which no rank ran."""
    wasted_gpu_seconds: int | None = None
    """The part of gpuSeconds outside the steps that were kept, or the idle part if it has none."""
    last_failure: LastFailure | None = None
    avoided_nodes: list[str] | None = None
    """Nodes that the job avoids after a fault. To clear them, give the annotation
    dsjob.io/clear-avoided-nodes a new value."""
    result: Result | None = None
    start_time: datetime | None = None
    """When the ranks first ran."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    run: Run = Run()

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def idle(self) -> bool:
        """Whether the job should have no running pods."""
        return self.finished or self.phase == "Suspended"

    def in_phase(self, phase: Phase, reason: str, message: str) -> "Status":
        return self.but(phase=phase, reason=reason, message=message, queue_position=None)

    def with_run(self, **changes: Any) -> "Status":
        """Return a copy with these fields of `run` replaced."""
        return self.but(run=self.run.but(**changes))
