"""Compute a job's next status, and the actions to take, from its observed state.

`reconcile` is pure, and the caller stores the status before it acts. So a crash at any point, or a
second leader, can only repeat a step.
"""

from dataclasses import replace
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.actions import Decision, add_actions
from deepspeed_operator.controller.children.reader import pin_reader
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods, Observed
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies import (
    bad_nodes,
    cleanup,
    conditions,
    deadlines,
    kueue,
    queueing,
    resize,
    usage,
)
from deepspeed_operator.controller.policies.completion import fail_with_reason, final_status
from deepspeed_operator.controller.policies.generations import suspend
from deepspeed_operator.controller.policies.goodput import update_goodput
from deepspeed_operator.controller.policies.partial_allocation import release_if_due
from deepspeed_operator.controller.policies.phase import update_phase
from deepspeed_operator.controller.policies.pod_failure import (
    abandon_lost_pods,
    handle_pod_failure,
)
from deepspeed_operator.controller.policies.reports import (
    apply_reports,
    current_report,
    missed_notices,
)
from deepspeed_operator.controller.policies.storage import storage_warning
from deepspeed_operator.controller.policies.validation import find_spec_errors
from deepspeed_operator.controller.settings import JobSettings
from dsjob_runtime import failures
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire.report import Report

# A waiting job depends on things that are not watched: claims, pod Events, its Workload.
REQUEUE_INTERVAL = timedelta(seconds=10)
_PREDECESSOR_INTERVAL = timedelta(seconds=1)


def reconcile(job: Job, observed: Observed, settings: JobSettings, now: datetime) -> Decision:
    """Return the decision for one job."""
    if job.deleting:
        return reconcile_deleted(observed.pods, now, job.status)

    before = job.status
    status = kueue.join_default_queue(job, before, observed)
    job = replace(job, status=status)
    report = None
    missed = []
    observed = abandon_lost_pods(status, observed)
    if not status.finished:
        job_pods = JobPods(observed.pods, job.spec.workers, status.run)
        report = current_report(status, job_pods, observed)
        missed = [] if report else list(missed_notices(status, job_pods))
        status = apply_reports(status, job_pods, report)
        status = bad_nodes.clear_nodes(job, status, report)
        status = _advance(job, status, job_pods, observed, report, settings, now)
        status = deadlines.update_timers(status, now)
        report_missing = job_pods.all_running and not report
        status = deadlines.enforce_deadlines(job, status, now, report_missing=report_missing)
        status = status.with_run(lease=settings.lease)
        status = bad_nodes.clear_suspects(status) if status.phase == "Failed" else status

    decision = Decision(status=_fill_derived_fields(job, status, observed, now), events=missed)
    decision.events += conditions.events(before, decision.status, report)
    add_actions(decision, job, observed, now)
    is_new = decision.status.run.images and not before.run.images
    has_begun = decision.status.start_time and not before.start_time
    warnings = [
        is_new and storage_warning(job.spec, observed.claim_modes),
        has_begun and kueue.unmanaged_warning(job, observed),
    ]
    decision.events += [Notice(*warning, warning=True) for warning in warnings if warning]
    decision.wake_at = _next_wake(job, decision.status, observed, now)
    return decision


def reconcile_deleted(
    pods: tuple[Pod, ...], now: datetime, status: Status | None = None
) -> Decision:
    """Return the decision for a deleted job. The garbage collector deletes its own objects."""
    return Decision(
        status or Status(),
        delete_workloads=kueue.stuck_groups(pods, current=None, now=now),
        wake_at=_earliest([pod.deletion_time for pod in pods], now),
    )


def is_disruptive(before: Status, after: Status) -> bool:
    """Return whether the change fails the job or replaces its pods.

    The cache is not trusted for such a change: the caller lists the pods and decides again.
    """
    failing = after.phase == "Failed" and before.phase not in (None, "Failed")
    return failing or after.run.generation != before.run.generation


def _advance(
    job: Job,
    status: Status,
    job_pods: JobPods,
    observed: Observed,
    report: Report | None,
    settings: JobSettings,
    now: datetime,
) -> Status:
    """Apply the policies in order of precedence, and return the next status."""
    if ended := final_status(job, status, job_pods, report, settings):
        return ended
    if problem := find_spec_errors(job, observed, settings):
        return fail_with_reason(status, failures.INVALID_SPEC, problem)
    if job.policy.suspend:
        return suspend(status, "Suspended", "spec.runPolicy.suspend is true")
    if job.deactivated:
        return status
    status = status.with_run(
        images=job.images(settings), first_version=status.run.first_version or job.version
    )
    if not status.run.first_workers:
        status = pin_reader(job, status, settings)
    if not status.run.workers:
        first = status.run.first_workers or job.spec.workers
        status = status.with_run(first_workers=first, workers=job.spec.workers)
    if resized := resize.resize_after_edit(job, status):
        return resized
    if status.run.not_before:
        if now < status.run.not_before:
            return status
        status = status.with_run(not_before=None)
    changed = (
        bad_nodes.replace_workers(status, job_pods, report, now)
        or handle_pod_failure(job, status, job_pods, now)
        or bad_nodes.renew_pending_workers(job.status, status, job_pods)
        or status
    )
    changed = kueue.regroup_if_needed(job, changed, observed, settings.hold_seconds, now)
    if changed is not status:
        return changed
    if (changed := queueing.give_way(status, job_pods, observed)) is not status:
        return changed
    status = update_phase(job, status, job_pods, observed, report)
    fitted = resize.fit_to_capacity(job, status, job_pods, observed, settings.hold_seconds, now)
    if fitted.run.unfit_since or fitted.run.generation != status.run.generation:
        return fitted
    return release_if_due(job, fitted, job_pods, observed, settings.hold_seconds, now)


def _fill_derived_fields(job: Job, status: Status, observed: Observed, now: datetime) -> Status:
    """Set the fields that follow from the phase."""
    job_pods = JobPods(observed.pods, job.spec.workers, status.run)
    running = sum(pod.running and pod.alive for pod in job_pods.workers)
    has_no_support = status.run.released or observed.supported is False or not status.run.images
    status = status.but(
        observed_generation=job.generation,
        workers=0 if status.finished else running,
        start_time=status.start_time or (now if status.run.attempts else None),
        completion_time=status.completion_time or (now if status.finished else None),
    ).with_run(released=status.idle and has_no_support)
    status = update_goodput(job.status, status, now)
    status = status.but(conditions=conditions.conditions(status, now))
    return usage.update_usage(job.status, status, observed.holdings, now)  # must be the last change


def _next_wake(job: Job, status: Status, observed: Observed, now: datetime) -> datetime | None:
    times = [
        deadlines.active_deadline(job, status),
        deadlines.start_deadline(job, status),
        status.run.not_before,
        status.run.standby_at,
        resize.next_check(status, now),
        usage.next_refresh(status, observed.holdings),
        cleanup.shutdown_deadline(job.spec, status),
        cleanup.keep_deadline(job.spec, status),
        cleanup.expiry(job.policy, status),
        now + REQUEUE_INTERVAL if status.run.waiting_since or status.phase == "Queued" else None,
        now + _PREDECESSOR_INTERVAL if observed.predecessor else None,
        *(pod.deletion_time for pod in observed.pods),
    ]
    return _earliest(times, now)


def _earliest(times: list[datetime | None], now: datetime) -> datetime | None:
    return min((time for time in times if time and time > now), default=None)
