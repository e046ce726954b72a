"""The one decision: from a job and what is known of it, its next status and what to do.

It is pure, and the caller stores the status before it acts. So a crash at any point, or a second
leader, can only repeat a step.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Images, Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed, Slot
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.policies import announcing, cleanup, deadlines, sizing
from deepspeed_operator.controller.policies.goodput import keep_goodput
from deepspeed_operator.controller.policies.losses import (
    after_a_loss,
    give_up_on_pods,
    next_generation,
)
from deepspeed_operator.controller.policies.outcome import failed_for, launchers_verdict
from deepspeed_operator.controller.policies.reports import (
    current_report,
    missed_notices,
    take_reports,
)
from deepspeed_operator.controller.policies.storage import storage_warning
from deepspeed_operator.controller.policies.validity import invalidity
from deepspeed_operator.controller.policies.waiting import standing
from deepspeed_operator.controller.policies.yielding import let_go_if_due
from deepspeed_operator.controller.settings import JobSettings
from dsjob_runtime import failures
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire.report import Report

# What a waiting job depends on has no watch: quota, claims, its pods' Events, other jobs.
LOOK_AGAIN = timedelta(seconds=10)


@dataclass
class Decision:
    status: Status
    events: list[Notice] = field(default_factory=list)
    delete_pods: list[Pod] = field(default_factory=list)
    create_support: bool = False
    renew_group: bool = False
    create_pods: list[Slot] = field(default_factory=list)
    remove_support: bool = False
    delete_job: bool = False
    wake_at: datetime | None = None


def reconcile(job: Job, seen: Observed, settings: JobSettings, now: datetime) -> Decision:
    if job.deleting:  # its objects follow it by their owner references
        return Decision(job.status)

    status, report, missed = job.status, None, []
    seen = give_up_on_pods(status, seen)
    if not status.finished:
        crew = Crew(seen.pods, job.spec.workers, status.run)
        report = current_report(status, crew, seen)
        missed = [] if report else list(missed_notices(status, crew))
        status = take_reports(status, crew, report)
        status = _advance(job, status, crew, seen, report, settings, now)
        status = deadlines.keep_clocks(status, now)
        unheard = crew.all_running and not report
        status = deadlines.enforce_deadlines(job.policy, status, now, unheard=unheard)

    decision = Decision(_complete(job, status, seen, now), missed)
    decision.events += announcing.events(job.status, decision.status, report)
    first_start = decision.status.run.images and not job.status.run.images
    if first_start and (warning := storage_warning(job.spec, seen.claim_modes)):
        decision.events.append(Notice(*warning, warning=True))
    _add_actions(decision, job, seen, now)
    decision.wake_at = _next_wake(job, decision.status, seen, now)
    return decision


def is_drastic(before: Status, after: Status) -> bool:
    """Such a step is not taken on the cache's word: the caller lists the pods and decides again."""
    failing = after.phase == "Failed" and before.phase not in (None, "Failed")
    return failing or after.run.generation != before.run.generation


def _advance(
    job: Job,
    status: Status,
    crew: Crew,
    seen: Observed,
    report: Report | None,
    settings: JobSettings,
    now: datetime,
) -> Status:
    if ended := launchers_verdict(job, status, crew, report):
        return ended
    if problem := invalidity(job, seen, settings):
        return failed_for(status, failures.INVALID_SPEC, problem)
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
    if resized := sizing.after_an_edit(job, status):
        return resized
    if status.run.not_before:
        if now < status.run.not_before:
            return status
        status = status.with_run(not_before=None)
    if recovering := after_a_loss(job, status, crew, now):
        return recovering
    status = standing(job, status, crew, seen, report)
    fitted = sizing.fit_to_room(job, status, crew, seen, settings.hold_seconds, now)
    if fitted.run.unfit_since or fitted.run.generation != status.run.generation:
        return fitted
    status = fitted
    return let_go_if_due(job, status, crew, seen, settings.hold_seconds, now)


def _complete(job: Job, status: Status, seen: Observed, now: datetime) -> Status:
    """Fill in all that follows from the phase."""
    crew = Crew(seen.pods, job.spec.workers, status.run)
    running = sum(pod.running and pod.alive for pod in crew.workers)
    has_no_support = status.run.released or seen.supported is False or not status.run.images
    status = status.but(
        observed_generation=job.generation,
        workers=0 if status.finished else running,
        start_time=status.start_time or (now if status.run.attempts else None),
        completion_time=status.completion_time or (now if status.finished else None),
    ).with_run(released=_is_idle(status) and has_no_support)
    status = keep_goodput(job.status, status, now)
    return status.but(conditions=announcing.conditions(status, now))


def _add_actions(decision: Decision, job: Job, seen: Observed, now: datetime) -> None:
    status = decision.status
    crew = Crew(seen.pods, job.spec.workers, status.run)
    if status.finished:
        unwanted = cleanup.pods_to_remove(job.spec, status, seen.pods, now)
        decision.delete_job = bool((due := cleanup.expiry(job.policy, status)) and due <= now)
    else:
        unwanted = list(seen.pods) if _is_idle(status) else crew.strangers
    decision.delete_pods = [pod for pod in unwanted if not pod.deleted_by]

    if _is_idle(status):
        # The NetworkPolicy guards the ranks for as long as they are saving.
        quiet = not any(pod.may_have_ranks(now) for pod in seen.pods)
        decision.remove_support = quiet and not status.run.released
    elif status.run.pods_started:  # a worker that stands by is made again, once its name is free
        taken = {pod.worker for pod in crew.strangers if pod.generation == status.run.generation}
        if not (status.run.standby_at and now < status.run.standby_at):
            decision.create_pods = [s for s in crew.vacant if s not in {*taken, *crew.needed}]
    elif not status.run.not_before:
        # New ranks must not look for a checkpoint while the old ones are still writing it.
        quiet = not any(pod.may_have_ranks(now) for pod in crew.strangers)
        # A quota that has no room for every worker must still have room for the launcher.
        wanted = sorted(crew.vacant, key=lambda s: s is not None) if crew.workers else crew.vacant
        decision.create_pods = wanted if quiet else []
        # Not made twice, as a full quota would refuse them before it saw that they exist.
        supported = seen.supported or status.run.supported or crew.members
        decision.create_support = bool(decision.create_pods) and not supported
        resized = status.run.generation > 1 and not (crew.members or job.spec.min_workers)
        decision.renew_group = bool(decision.create_pods and supported and resized)


def _is_idle(status: Status) -> bool:
    return status.finished or status.phase == "Suspended"


def _next_wake(job: Job, status: Status, seen: Observed, now: datetime) -> datetime | None:
    times = [
        deadlines.active_deadline(job.policy, status),
        deadlines.start_deadline(job.policy, status),
        status.run.not_before,
        status.run.standby_at,
        sizing.next_look(status, now),
        cleanup.parting_time(job.spec, status),
        cleanup.expiry(job.policy, status),
        now + LOOK_AGAIN if status.run.waiting_since else None,
        *(pod.deleted_by for pod in seen.pods),
    ]
    return min((time for time in times if time and time > now), default=None)
