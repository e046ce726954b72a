"""Copy progress, counters and failures from the launcher's report into the status."""

import functools
from collections import Counter
from collections.abc import Iterator

from deepspeed_operator.api.status import LastFailure, Progress, Status
from deepspeed_operator.controller.observed import JobPods, Observed
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.report import parse_report
from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import codec
from dsjob_runtime.wire.report import History, Report


def last_report(launcher: Pod | None) -> Report | None:
    """Return the report in a terminated launcher's termination message."""
    return parse_report(launcher.exit.message) if launcher and launcher.exit else None


def current_report(status: Status, job_pods: JobPods, observed: Observed) -> Report | None:
    """Return the latest report of the current generation's launcher."""
    report = last_report(job_pods.launcher) or observed.report
    return report if report and report.generation == status.run.generation else None


def apply_reports(status: Status, job_pods: JobPods, report: Report | None) -> Status:
    """Update the status from `report`, or else from the final reports of stopped launchers."""
    if not report:
        return functools.reduce(_apply_counters, _stale_launcher_reports(job_pods), status)
    if report.failure:
        status = status.but(last_failure=to_last_failure(report.failure, job_pods))
    notices_seen = max(status.run.notices_seen, report.notice_count)
    status = _apply_counters(status, report).with_run(notices_seen=notices_seen)
    if report.history:  # such a launcher clears its count of retries after progress
        status = with_history(status, report.history).with_run(retries_spent=report.retries_spent)
    return status


def history(status: Status) -> History:
    return codec.loads(History, status.run.history or "{}")


def with_history(status: Status, past: History) -> Status:
    return status.with_run(history=None if past == History() else codec.dumps(past))


def missed_notices(status: Status, job_pods: JobPods) -> Iterator[Notice]:
    """Yield the notices of the restarts that a stopped launcher made after our last poll."""
    for earlier in _stale_launcher_reports(job_pods):
        missed = Counter(earlier.restart_reasons) - Counter(status.restarts_by_reason)
        for reason, count in missed.items():
            yield from [notice for notice in earlier.notices if notice.reason == reason][-count:]


def to_last_failure(failure: Failure, job_pods: JobPods, pod: Pod | None = None) -> LastFailure:
    """Return a failure as status.lastFailure, with its pod and node."""
    if failure.worker is not None:
        pod = job_pods.slots.get(failure.worker)
    return LastFailure(
        reason=failure.reason,
        message=failure.message,
        rank=failure.rank,
        exitCode=failure.exit_code,
        pod=pod.name if pod else None,
        node=pod.node if pod else None,
        logTail=failure.log_tail or None,
    )


def _stale_launcher_reports(job_pods: JobPods) -> Iterator[Report]:
    return filter(None, (last_report(pod) for pod in job_pods.stale_pods if pod.worker is None))


def _apply_counters(status: Status, report: Report) -> Status:
    progress = report.progress and Progress.model_validate(vars(report.progress), by_name=True)
    # The maximum of each.
    reasons = Counter(status.restarts_by_reason) | Counter(report.restart_reasons)
    return status.but(
        progress=progress or (None if report.unwatched else status.progress),
        restarts=max(status.restarts, report.restarts, reasons.total()),
        restarts_by_reason=dict(reasons) or None,
    ).with_run(
        attempts=max(status.run.attempts, report.attempts),
        retries_spent=max(status.run.retries_spent, report.retries_spent),
    )
