"""`spec.runPolicy` and `spec.scheduling`: when a job may run, and what follows a failure."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Model, refusal
from dsjob_runtime import failures, retry

_TEN_YEARS = 10 * 365 * 86400
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Reason = Annotated[str, Field(json_schema_extra={"enum": [*sorted(failures.REASONS)]})]

_RULE_MATCHES = Cel("has(self.reasons) || has(self.exitCodes)", "give reasons or exitCodes")
_QUEUE_FITS = Cel(
    "!has(self.queue) || (has(self.provider) && self.provider != 'coscheduling')",
    "needs the provider volcano or kueue",
    "queue",
)


class FailureRule(Model):
    """What to do about a failure that has one of these reasons and one of these exit codes."""

    cel = (_RULE_MATCHES,)

    action: Literal["Fail", "Retry", "RetryUncounted"]
    """Retry counts against backoffLimit, and RetryUncounted does not."""
    reasons: list[Reason] | None = Field(None, min_length=1, max_length=32)
    """As in status.lastFailure.reason. By default, any."""
    exit_codes: list[Annotated[int, Field(ge=1, le=255)]] | None = Field(
        None, min_length=1, max_length=255
    )
    """Of the rank or pod that failed; a signal gives 128 plus its number. By default, any."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.reasons and not self.exit_codes:
            raise _RULE_MATCHES.broken()
        if set(self.reasons or ()) - set(failures.REASONS):
            raise refusal(f"each must be one of {', '.join(sorted(failures.REASONS))}", "reasons")
        return self


class RunPolicy(Model):
    """The job's life cycle."""

    suspend: bool = False
    """Stop the ranks gracefully and remove the pods. Set it back to false to go on."""
    backoff_limit: int = Field(3, ge=0, le=1_000_000)
    """How many failed attempts are tried again. Evictions don't count."""
    failure_rules: list[FailureRule] = Field([], max_length=32)
    """The first rule that matches a failure decides what follows it."""
    active_deadline_seconds: int | None = Field(None, ge=1, le=_TEN_YEARS)
    """The job fails after this long in all, not counting time Queued or Suspended."""
    start_deadline_seconds: int | None = Field(None, ge=1, le=_TEN_YEARS)
    """The job fails if a start or restart takes this long, not counting time Queued."""
    grace_period_seconds: int = Field(30, ge=0, le=86400)
    """How long the ranks get to save and end after SIGTERM."""
    hang_timeout_seconds: int = Field(120, ge=0, le=_TEN_YEARS)
    """The least silence that can count as a hang. Slow or new phases get more. 0 turns it off."""
    warm_spares: bool = True
    """Keep a process on each worker with the heavy imports done, so that ranks start at once."""
    ttl_seconds_after_finished: int | None = Field(None, ge=0, le=_TEN_YEARS)
    """The job is deleted this long after it finished."""
    clean_pod_policy: Literal["Running", "All"] = "Running"
    """Which pods go when the job finishes. Pods that have ended hold logs, and no GPU."""

    def retry_policy(self) -> retry.RetryPolicy:
        rules = [
            retry.Rule(r.action, r.reasons or [], r.exit_codes or []) for r in self.failure_rules
        ]
        return retry.RetryPolicy(self.backoff_limit, rules)


class Scheduling(Model):
    """How the job's pods are admitted."""

    cel = (_QUEUE_FITS,)

    provider: Literal["volcano", "coscheduling", "kueue"] | None = None
    """What admits all pods together. Kueue's queue-name label on the job implies kueue."""
    queue: Annotated[ObjectName, Field(max_length=63)] | None = None
    """Volcano's Queue, or Kueue's LocalQueue."""
    priority_class_name: ObjectName | None = None
    """The PriorityClass of all the job's pods."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.queue and self.provider not in ("volcano", "kueue"):
            raise _QUEUE_FITS.broken()
        return self
