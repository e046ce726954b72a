"""`spec.runPolicy` and `spec.scheduling`: when a job runs, and how failures are handled."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Model, field_error
from dsjob_runtime import failures, retry
from dsjob_runtime.wire.plan import Limits

_TEN_YEARS = 10 * 365 * 86400
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Reason = Annotated[str, Field(json_schema_extra={"enum": [*sorted(failures.REASONS)]})]

_RULE_HAS_CONDITION = Cel("has(self.reasons) || has(self.exitCodes)", "give reasons or exitCodes")
_QUEUE_NEEDS_PROVIDER = Cel(
    "!has(self.queue) || (has(self.provider) && self.provider != 'coscheduling')",
    "needs the provider volcano or kueue",
    "queue",
)


class FailureRule(Model):
    """The action for failures that match one of the reasons and one of the exit codes."""

    cel = (_RULE_HAS_CONDITION,)

    action: Literal["Fail", "Retry", "RetryUncounted", "ReplacePod"]
    """Fail ends the job. Retry counts against backoffLimit, and RetryUncounted does not. ReplacePod
    moves the worker to another node, uncounted, or is a Retry if moving it has not helped."""
    reasons: list[Reason] | None = Field(None, min_length=1, max_length=32)
    """Failure reasons to match, as in status.lastFailure.reason. Defaults to any."""
    exit_codes: list[Annotated[int, Field(ge=1, le=255)]] | None = Field(
        None, min_length=1, max_length=255
    )
    """Exit codes of the failed rank or pod to match; 128 + N for signal N. Defaults to any."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.reasons and not self.exit_codes:
            raise _RULE_HAS_CONDITION.error()
        if set(self.reasons or ()) - set(failures.REASONS):
            raise field_error(
                f"each must be one of {', '.join(sorted(failures.REASONS))}", "reasons"
            )
        return self


class Preflight(Model):
    """A check of the workers before the first attempt on new pods, and after an unexplained fault.

    A worker that fails it twice is moved to another node.
    """

    enabled: bool | None = None
    """Have each GPU compute a known product, and pairs of workers time a collective. By default
    this is done on a cluster if the job has GPUs. It needs PyTorch in the image."""
    command: list[Annotated[str, Field(max_length=4096)]] | None = Field(
        None, min_length=1, max_length=64
    )
    """A command that each worker runs too, unless enabled is false. It must exit with 0."""
    timeout_seconds: int = Field(300, ge=1, le=86400)
    """Time allowed for the built-in check, and again for the command."""
    replace_slow_workers: bool = False
    """Save a checkpoint and move a worker that is steadily slower than its peers in training."""


class RunPolicy(Model):
    """Suspension, retries, deadlines and cleanup."""

    suspend: bool = False
    """Stop the ranks gracefully and delete the pods. Set it back to false to resume."""
    backoff_limit: int = Field(3, ge=0, le=1_000_000)
    """Number of retries before the job fails. Evictions don't count."""
    backoff_reset_seconds: int = Field(1800, ge=0, le=_TEN_YEARS)
    """Time in new steps after which earlier retries no longer count. With 0 they always do."""
    failure_rules: list[FailureRule] = Field([], max_length=32)
    """Rules for handling failures. The first rule that matches applies."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=_TEN_YEARS)
    """Total run time after which the job fails, excluding time Queued or Suspended."""
    start_deadline_seconds: int | None = Field(None, ge=1, le=_TEN_YEARS)
    """Time allowed for each start or restart before the job fails. Time in a gang scheduler's queue
    does not count."""
    grace_period_seconds: int = Field(30, ge=0, le=86400)
    """Time that the ranks get to save a checkpoint and exit after SIGTERM."""
    hang_timeout_seconds: int = Field(120, ge=0, le=_TEN_YEARS)
    """Minimum time without progress that counts as a hang. Slow or new phases get longer. 0
    disables hang detection."""
    first_step_deadline_seconds: int | None = Field(None, ge=1, le=_TEN_YEARS)
    """Time after which an attempt that has not finished a step counts as a hang."""
    preflight: Preflight | None = None
    warm_spares: bool = True
    """Keep a process on each worker with the slow imports done, so that ranks start quickly."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=_TEN_YEARS)
    """Time after which a finished job is deleted."""
    clean_pod_policy: Literal["Running", "All"] = "Running"
    """Which pods to delete when the job finishes. Terminated pods keep logs and hold no GPU."""
    keep_failed_workers_seconds: int = Field(0, ge=0, le=86400)
    """Time that the workers stay for `dsjob exec` after the ranks have failed the job, holding
    their GPUs. `dsjob release` ends it early."""
    max_log_megabytes: int = Field(64, ge=0, le=10_000)
    """Size limit of each worker's logs in the run directory, and of the launcher's. The oldest
    lines are dropped, except for the first. 0 stores no logs."""

    def retry_policy(self) -> retry.RetryPolicy:
        rules = [
            retry.Rule(r.action, r.reasons or [], r.exit_codes or []) for r in self.failure_rules
        ]
        return retry.RetryPolicy(self.backoff_limit, rules)

    def limits(self) -> Limits:
        """Return the settings of the launcher that can be edited while it runs."""
        return Limits(
            retry=self.retry_policy(),
            hang_seconds=self.hang_timeout_seconds,
            first_step_seconds=self.first_step_deadline_seconds or 0,
            backoff_reset_seconds=self.backoff_reset_seconds,
        )


class Scheduling(Model):
    """Gang scheduling, queueing and priority of the job's pods."""

    cel = (_QUEUE_NEEDS_PROVIDER,)

    provider: Literal["volcano", "coscheduling", "kueue"] | None = None
    """Gang scheduler that admits all pods together. Kueue's queue-name label implies kueue."""
    queue: Annotated[ObjectName, Field(max_length=63)] | None = None
    """Name of the Volcano Queue or Kueue LocalQueue."""
    priority_class_name: ObjectName | None = None
    """Name of the PriorityClass of all the job's pods."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.queue and self.provider not in ("volcano", "kueue"):
            raise _QUEUE_NEEDS_PROVIDER.error()
        return self
