"""Explain why a job is pending, slow or failed, from its status, Events and rank 0's metrics."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from deepspeed_operator.api.status import LastFailure
from deepspeed_operator.client import staleness
from deepspeed_operator.client.advice import ADVICE
from deepspeed_operator.client.connection import Connection
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.controller.children.common import METRICS_PORT
from deepspeed_operator.kube import Body, ClusterError
from dsjob_runtime.rank import records

# Each phase, the fraction of the time above which it is reported, the reason, and a description.
_PHASE_LIMITS = (
    (records.DATA, 0.2, "SlowData", "waiting for data"),
    (records.CHECKPOINT, 0.1, "SavesOften", "saving checkpoints"),
    (records.VALIDATION, 0.2, "ValidatesOften", "validating"),
    (records.OPTIMIZER, 0.35, "SlowOptimizer", "in the optimizer"),
)
_LOW_MFU = 0.2
_LOW_GOODPUT = 0.8
_MAX_WARNINGS = 5
_PHASE_SECONDS = "dsjob_phase_seconds_total"
_POD_NAME = re.compile(r"\b[a-z][-a-z0-9]*-(?:launcher|worker-\d+)-[a-z2-7]{7}\b")


@dataclass(frozen=True)
class Finding:
    """One item of `dsjob why`. The field names are the keys of its JSON output."""

    reason: str
    what: str
    evidence: str | None = None
    advice: str | None = None


@dataclass(frozen=True)
class RankMetrics:
    """Rank 0's metrics."""

    phases: Mapping[str, float] = field(default_factory=dict)  # total seconds in each phase
    mfu: float | None = None


def diagnose(connection: Connection, job: Job) -> list[Finding]:
    """Return the findings from the job's status and metrics, then its recent warning Events."""
    findings = []
    if job.status.phase and (stale := staleness.find_staleness(connection, [job])):
        findings.append(Finding("StaleStatus", stale, advice=staleness.ADVICE))
    pods = connection.items("Pod", labelSelector=job.selector)
    metrics = _scrape_rank_zero(connection, job) if job.status.phase == "Running" else None
    events = connection.items("Event", fieldSelector=f"involvedObject.uid={job.uid},type=Warning")
    return [
        *findings,
        *explain(job, metrics),
        *unmeasured(job),
        *recent_warnings(job, events, pods),
    ]


def unmeasured(job: Job) -> list[Finding]:
    """Return a finding for each figure of a script that the hook can't measure."""
    messages = job.status.progress.unmeasured if job.status.progress else None
    return [Finding("NotMeasured", m, advice=ADVICE["NotMeasured"]) for m in messages or ()]


def recent_warnings(job: Job, events: Sequence[Body], pods: Sequence[Body]) -> list[Finding]:
    """Return the latest warning Event of each reason, unless it is resolved or in the status."""
    phases = {
        pod["metadata"]["name"]: pod["status"].get("phase")
        for pod in pods
        if "deletionTimestamp" not in pod["metadata"]
    }

    def applies(event: Body) -> bool:
        # Events with a known reason are either resolved or already among the findings.
        if event["reason"] in ADVICE or event["reason"] == job.status.reason:
            return False
        named = _POD_NAME.findall(event["message"])
        if named and event["message"].startswith(f"Pod {named[0]}:"):  # why it did not start
            return phases.get(named[0]) == "Pending"
        return not named or any(name in phases for name in named)

    ordered = sorted(filter(applies, events), key=lambda event: event.get("lastTimestamp") or "")
    latest = {event["reason"]: event["message"] for event in ordered}
    findings = [Finding(reason, f"Warning {reason}: {text}") for reason, text in latest.items()]
    return findings[-_MAX_WARNINGS:]


def explain(job: Job, metrics: RankMetrics | None) -> Iterator[Finding]:
    """Yield the findings that follow from the job's status and rank 0's metrics."""
    status, failure = job.status, job.status.last_failure

    def finding(reason: str, what: str, evidence: str | None = None) -> Finding:
        advice = ADVICE.get(reason, "").replace("JOB", job.name) or None
        if advice and failure and failure.rank is not None:
            advice = advice.replace("--rank N", f"--rank {failure.rank}")
        return Finding(reason, what, evidence, advice)

    if status.phase is None:
        yield finding("NoOperator", f"No operator has reconciled {job.name} yet.")
    elif status.phase == "Failed":
        restarts = f", after {status.restarts} restart(s)" if status.restarts else ""
        what = f"{job.name} failed{restarts} ({status.reason}): {status.message}"
        yield finding(status.reason, what, _evidence(failure))
        return
    elif status.phase == "Succeeded":
        yield Finding(status.reason, f"{job.name} succeeded: {status.message}")
        return
    elif status.phase == "Running":
        slow = [finding(*cause) for cause in _slowdowns(job, metrics)]
        at = f", at step {status.progress.step}" if status.progress else ""
        note = "" if slow else " No bottleneck was found."
        if status.progress and not metrics:
            note += " Its time by phase could not be read from its first worker."
        yield from [Finding("Running", f"{job.name} is running{at}.{note}"), *slow]
    else:
        what = f"{job.name} is {status.phase.lower()} ({status.reason}): {status.message}"
        yield finding(status.reason, what)
    if failure and failure.reason != status.reason:
        what = f"It has restarted {status.restarts} time(s), last for {failure.reason}: "
        yield finding(failure.reason, what + failure.message, _evidence(failure))


def _slowdowns(job: Job, metrics: RankMetrics | None) -> Iterator[tuple[str, str]]:
    status, wanted = job.status, job.spec.get("workers", 1)
    if len(job.members) < wanted:
        yield "FewerWorkers", f"It has only {len(job.members)} of its {wanted} workers."
    if not (progress := status.progress):
        yield "NoProgress", "It has not reported a step yet."
        return
    if progress.slow_rank is not None and progress.slow_ratio:
        slowdown = f"takes {progress.slow_ratio:.1f} times as long as its peers"
        yield "SlowRank", f"Rank {progress.slow_rank} {slowdown}, and all wait for it."
    if status.restarts and status.goodput is not None and status.goodput < _LOW_GOODPUT:
        yield "LowGoodput", f"Only {status.goodput:.0%} of its time went to useful steps."
    total = sum(metrics.phases.values()) if metrics else 0
    for phase, limit, reason, activity in _PHASE_LIMITS:
        if metrics and total and (share := metrics.phases.get(phase, 0) / total) > limit:
            yield reason, f"Rank 0 spends {share:.0%} of its time {activity}."
    if metrics and metrics.mfu is not None and metrics.mfu < _LOW_MFU:
        yield "LowMfu", f"Rank 0 reaches {metrics.mfu:.0%} of its device's peak."


def _evidence(failure: LastFailure | None) -> str | None:
    if not failure:
        return None
    location = failure.pod and f"In pod {failure.pod}"
    if location and failure.node:
        location += f" on {failure.node}"
    return "\n".join(filter(None, [location, failure.log_tail])) or None


def _scrape_rank_zero(connection: Connection, job: Job) -> RankMetrics | None:
    """Return rank 0's metrics, or None if a NetworkPolicy or RBAC blocks the pod proxy."""
    selector = f"{job.selector},{names.WORKER_LABEL}={job.members[0]}"
    with contextlib.suppress(ClusterError, ValueError):
        for pod in connection.items("Pod", labelSelector=selector)[:1]:
            location = connection.path("Pod", f"{pod['metadata']['name']}:{METRICS_PORT}")
            page = connection.read("GET", f"{location}/proxy/metrics").decode()
            samples = [s for family in text_string_to_metric_families(page) for s in family.samples]
            rank_zero = [sample for sample in samples if sample.labels.get("rank") == "0"]
            phases = {s.labels["phase"]: s.value for s in rank_zero if s.name == _PHASE_SECONDS}
            mfu = next((s.value for s in rank_zero if s.name == "dsjob_mfu_ratio"), None)
            return RankMetrics(phases, mfu)
    return None
