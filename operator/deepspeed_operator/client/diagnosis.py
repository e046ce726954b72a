"""Why a job is pending, slow or failed, from its status, its Events and its first worker."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from deepspeed_operator.api.status import LastFailure
from deepspeed_operator.client.advice import ADVICE
from deepspeed_operator.client.connection import ClusterError, Connection
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children.common import METRICS_PORT
from dsjob_runtime.rank import records

# A phase, the share of the time from which it is worth a word, and that word.
_COSTLY = (
    (records.DATA, 0.2, "SlowData", "waiting for data"),
    (records.CHECKPOINT, 0.1, "SavesOften", "saving checkpoints"),
    (records.VALIDATION, 0.2, "ValidatesOften", "validating"),
    (records.OPTIMIZER, 0.35, "SlowOptimizer", "in the optimizer"),
)
_LOW_MFU, _LOW_GOODPUT = 0.2, 0.8
_MOST_WARNINGS = 5
_PHASE_SECONDS = "dsjob_phase_seconds_total"


@dataclass(frozen=True)
class Finding:
    reason: str
    what: str
    evidence: str | None = None
    advice: str | None = None


@dataclass(frozen=True)
class Pace:
    """Of rank 0."""

    phases: Mapping[str, float] = field(default_factory=dict)  # seconds in each so far
    mfu: float | None = None


def diagnose(connection: Connection, job: Job) -> list[Finding]:
    pace = _pace(connection, job) if job.status.phase == "Running" else None
    findings = list(explain(job, pace))
    selector = f"involvedObject.uid={job.uid},type=Warning"
    events = connection.items("events", fieldSelector=selector)
    events.sort(key=lambda event: event.get("lastTimestamp") or "")
    # What it once waited for, or failed of, is past or told already.
    notices = {e["reason"]: e["message"] for e in events if e["reason"] not in ADVICE}
    for reason, message in list(notices.items())[-_MOST_WARNINGS:]:
        findings.append(Finding(reason, f"It warned of {reason}: {message}"))
    return findings


def explain(job: Job, pace: Pace | None) -> Iterator[Finding]:
    status, failure = job.status, job.status.last_failure

    def found(reason: str, what: str, evidence: str | None = None) -> Finding:
        advice = ADVICE.get(reason, "").replace("JOB", job.name) or None
        if advice and failure and failure.rank is not None:
            advice = advice.replace("--rank N", f"--rank {failure.rank}")
        return Finding(reason, what, evidence, advice)

    if status.phase is None:
        yield found("NoOperator", f"No operator has looked at {job.name} yet.")
    elif status.phase == "Failed":
        tries = f", after {status.restarts} restart(s)" if status.restarts else ""
        what = f"{job.name} failed{tries} ({status.reason}): {status.message}"
        yield found(status.reason, what, _evidence(failure))
        return
    elif status.phase == "Succeeded":
        yield Finding(status.reason, f"{job.name} succeeded: {status.message}")
        return
    elif status.phase == "Running":
        slow = [found(*cause) for cause in _slowness(job, pace)]
        at = f", at step {status.progress.step}" if status.progress else ""
        verdict = "" if slow else " Nothing that dsjob measures is holding it back."
        if status.progress and not pace:
            verdict += " Where its time goes could not be read from its first worker."
        yield from [Finding("Running", f"{job.name} is running{at}.{verdict}"), *slow]
    else:
        what = f"{job.name} is {status.phase.lower()} ({status.reason}): {status.message}"
        yield found(status.reason, what)
    if failure and failure.reason != status.reason:
        what = f"It has restarted {status.restarts} time(s), last for {failure.reason}: "
        yield found(failure.reason, what + failure.message, _evidence(failure))


def _slowness(job: Job, pace: Pace | None) -> Iterator[tuple[str, str]]:
    status, wanted = job.status, job.spec.get("workers", 1)
    if len(job.members) < wanted:
        yield "FewerWorkers", f"It has only {len(job.members)} of its {wanted} workers."
    if not (now := status.progress):
        yield "NoProgress", "It has told of no step yet."
        return
    if now.slow_rank is not None and now.slow_ratio:
        pace_of = f"takes {now.slow_ratio:.1f} times as long as its peers"
        yield "SlowRank", f"Rank {now.slow_rank} {pace_of}, and all wait for it."
    if status.restarts and status.goodput is not None and status.goodput < _LOW_GOODPUT:
        yield "LowGoodput", f"Only {status.goodput:.0%} of its time went to steps that were kept."
    total = sum(pace.phases.values()) if pace else 0
    for phase, most, reason, doing in _COSTLY:
        if pace and total and (share := pace.phases.get(phase, 0) / total) > most:
            yield reason, f"Rank 0 spends {share:.0%} of its time {doing}."
    if pace and pace.mfu is not None and pace.mfu < _LOW_MFU:
        yield "LowMfu", f"Rank 0 reaches {pace.mfu:.0%} of its device's peak."


def _evidence(failure: LastFailure | None) -> str | None:
    if not failure:
        return None
    where = failure.pod and f"In pod {failure.pod}" + f" on {failure.node}" * bool(failure.node)
    return "\n".join(filter(None, [where, failure.log_tail])) or None


def _pace(connection: Connection, job: Job) -> Pace | None:
    """None where a NetworkPolicy keeps the API server out, or the user may only view."""
    selector = f"{job.selector},{names.WORKER_LABEL}={job.members[0]}"
    with contextlib.suppress(ClusterError, ValueError):
        for pod in connection.items("pods", labelSelector=selector)[:1]:
            where = connection.path("pods", f"{pod['metadata']['name']}:{METRICS_PORT}")
            page = connection.open("GET", f"{where}/proxy/metrics").data.decode()
            samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
            own = [sample for sample in samples if sample.labels.get("rank") == "0"]
            phases = {s.labels["phase"]: s.value for s in own if s.name == _PHASE_SECONDS}
            return Pace(phases, next((s.value for s in own if s.name == "dsjob_mfu_ratio"), None))
    return None
