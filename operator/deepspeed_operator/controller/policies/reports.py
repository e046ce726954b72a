"""What the launcher's account adds to the status."""

import functools
from collections import Counter
from collections.abc import Iterator

from deepspeed_operator.api.status import LastFailure, Progress, Status
from deepspeed_operator.controller.observed import Crew, Observed
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.report import parse_report
from dsjob_runtime.failures import Failure
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire.report import Report


def last_report(launcher: Pod | None) -> Report | None:
    return parse_report(launcher.exit.message) if launcher and launcher.exit else None


def current_report(status: Status, crew: Crew, seen: Observed) -> Report | None:
    report = last_report(crew.launcher) or seen.report
    return report if report and report.generation == status.run.generation else None


def take_reports(status: Status, crew: Crew, report: Report | None) -> Status:
    """A launcher that was stopped has last words too: the step and attempt that it reached."""
    if not report:
        return functools.reduce(_take_counts, _parting_reports(crew), status)
    if report.failure:
        status = status.but(last_failure=locate(report.failure, crew))
    seen = max(status.run.notices_seen, report.notice_count)
    return _take_counts(status, report).with_run(notices_seen=seen)


def missed_notices(status: Status, crew: Crew) -> Iterator[Notice]:
    """Of the restarts that a stopped launcher made after our last poll."""
    for earlier in _parting_reports(crew):
        missed = Counter(earlier.restart_reasons) - Counter(status.restarts_by_reason)
        for reason, count in missed.items():
            yield from [notice for notice in earlier.notices if notice.reason == reason][-count:]


def locate(failure: Failure, crew: Crew, pod: Pod | None = None) -> LastFailure:
    if failure.worker is not None:
        pod = crew.slots.get(failure.worker)
    return LastFailure(
        reason=failure.reason,
        message=failure.message,
        rank=failure.rank,
        exitCode=failure.exit_code,
        pod=pod.name if pod else None,
        node=pod.node if pod else None,
        logTail=failure.log_tail or None,
    )


def _parting_reports(crew: Crew) -> Iterator[Report]:
    return filter(None, (last_report(pod) for pod in crew.strangers if pod.worker is None))


def _take_counts(status: Status, report: Report) -> Status:
    progress = report.progress and Progress.model_validate(vars(report.progress), by_name=True)
    reasons = Counter(status.restarts_by_reason) | Counter(report.restart_reasons)  # the greater
    return status.but(
        progress=progress or (None if report.unwatched else status.progress),
        restarts=max(status.restarts, report.restarts, reasons.total()),
        restarts_by_reason=dict(reasons) or None,
    ).with_run(
        attempts=max(status.run.attempts, report.attempts),
        retries_spent=max(status.run.retries_spent, report.retries_spent),
    )
