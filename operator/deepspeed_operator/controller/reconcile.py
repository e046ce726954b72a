"""Compute a job's next status, and the actions to take, from its observed state.

`reconcile` is pure, and the caller stores the status before it acts. So a crash at any point, or a
second leader, can only repeat a step.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Images, Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods, Observed, Slot
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies import cleanup, conditions, deadlines, resize
from deepspeed_operator.controller.policies.completion import fail_with_reason, final_status
from deepspeed_operator.controller.policies.goodput import update_goodput
from deepspeed_operator.controller.policies.partial_allocation import release_if_due
from deepspeed_operator.controller.policies.phase import update_phase
from deepspeed_operator.controller.policies.pod_failure import (
    abandon_lost_pods,
    handle_pod_failure,
    next_generation,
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

# A waiting job depends on things that are not watched: quota, claims, pod Events, other jobs.
REQUEUE_INTERVAL = timedelta(seconds=10)


@dataclass
class Decision:
    """The next status, and the actions to take once it is stored."""

    status: Status
    events: list[Notice] = field(default_factory=list)
    delete_pods: list[Pod] = field(default_factory=list)
    create_support: bool = False
    renew_group: bool = False
    create_pods: list[Slot] = field(default_factory=list)
    remove_support: bool = False
    delete_job: bool = False
    wake_at: datetime | None = None


def reconcile(job: Job, observed: Observed, settings: JobSettings, now: datetime) -> Decision:
    """Return the decision for one job."""
    if job.deleting:  # the garbage collector deletes its objects
        return Decision(job.status)

    status = job.status
    report = None
    missed = []
    observed = abandon_lost_pods(status, observed)
    if not status.finished:
        job_pods = JobPods(observed.pods, job.spec.workers, status.run)
        report = current_report(status, job_pods, observed)
        missed = [] if report else list(missed_notices(status, job_pods))
        status = apply_reports(status, job_pods, report)
        status = _advance(job, status, job_pods, observed, report, settings, now)
        status = deadlines.update_timers(status, now)
        report_missing = job_pods.all_running and not report
        status = deadlines.enforce_deadlines(job.policy, status, now, report_missing=report_missing)

    decision = Decision(status=_fill_derived_fields(job, status, observed, now), events=missed)
    decision.events += conditions.events(job.status, decision.status, report)
    first_start = decision.status.run.images and not job.status.run.images
    if first_start and (warning := storage_warning(job.spec, observed.claim_modes)):
        decision.events.append(Notice(*warning, warning=True))
    _add_actions(decision, job, observed, now)
    decision.wake_at = _next_wake(job, decision.status, observed, now)
    return decision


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
    if ended := final_status(job, status, job_pods, report):
        return ended
    if problem := find_spec_errors(job, observed, settings):
        return fail_with_reason(status, failures.INVALID_SPEC, problem)
    if job.policy.suspend:
        if status.phase not in (None, "Suspended"):
            status = next_generation(status, keep_workers=False).with_run(
                not_before=None, supported=False, workers=None
            )
        return status.in_phase("Suspended", "Suspended", "spec.runPolicy.suspend is true")
    if not status.run.images:
        images = Images(job=job.spec.image or settings.image, runtime=settings.runtime_image)
        status = status.with_run(images=images)
    if not status.run.workers:
        first = status.run.first_workers or job.spec.workers
        status = status.with_run(first_workers=first, workers=job.spec.workers)
    if resized := resize.resize_after_edit(job, status):
        return resized
    if status.run.not_before:
        if now < status.run.not_before:
            return status
        status = status.with_run(not_before=None)
    if recovering := handle_pod_failure(job, status, job_pods, now):
        return recovering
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
    ).with_run(released=_is_idle(status) and has_no_support)
    status = update_goodput(job.status, status, now)
    return status.but(conditions=conditions.conditions(status, now))


def _add_actions(decision: Decision, job: Job, observed: Observed, now: datetime) -> None:
    status = decision.status
    job_pods = JobPods(observed.pods, job.spec.workers, status.run)
    if status.finished:
        unwanted = cleanup.pods_to_remove(job.spec, status, observed.pods, now)
        decision.delete_job = bool((due := cleanup.expiry(job.policy, status)) and due <= now)
    else:
        unwanted = list(observed.pods) if _is_idle(status) else job_pods.stale_pods
    decision.delete_pods = [pod for pod in unwanted if not pod.deletion_time]

    if _is_idle(status):
        # The NetworkPolicy must protect the ranks while they save a checkpoint.
        ranks_stopped = not any(pod.may_run_ranks(now) for pod in observed.pods)
        decision.remove_support = ranks_stopped and not status.run.released
    elif status.run.pods_started:  # recreate a standby worker once its name is free
        taken = {
            pod.worker for pod in job_pods.stale_pods if pod.generation == status.run.generation
        }
        if not (status.run.standby_at and now < status.run.standby_at):
            decision.create_pods = [
                s for s in job_pods.missing if s not in {*taken, *job_pods.required}
            ]
    elif not status.run.not_before:
        # New ranks must not look for a checkpoint while the old ones are still writing it.
        ranks_stopped = not any(pod.may_run_ranks(now) for pod in job_pods.stale_pods)
        # The launcher goes first, so that it fits even if the quota can't take every worker.
        wanted = (
            sorted(job_pods.missing, key=lambda s: s is not None)
            if job_pods.workers
            else job_pods.missing
        )
        decision.create_pods = wanted if ranks_stopped else []
        # Never create these twice: a full quota would reject them before noticing that they exist.
        supported = observed.supported or status.run.supported or job_pods.current
        decision.create_support = bool(decision.create_pods) and not supported
        resized = status.run.generation > 1 and not (job_pods.current or job.spec.min_workers)
        decision.renew_group = bool(decision.create_pods and supported and resized)


def _is_idle(status: Status) -> bool:
    return status.finished or status.phase == "Suspended"


def _next_wake(job: Job, status: Status, observed: Observed, now: datetime) -> datetime | None:
    times = [
        deadlines.active_deadline(job.policy, status),
        deadlines.start_deadline(job.policy, status),
        status.run.not_before,
        status.run.standby_at,
        resize.next_check(status, now),
        cleanup.shutdown_deadline(job.spec, status),
        cleanup.expiry(job.policy, status),
        now + REQUEUE_INTERVAL if status.run.waiting_since else None,
        *(pod.deletion_time for pod in observed.pods),
    ]
    return min((time for time in times if time and time > now), default=None)
