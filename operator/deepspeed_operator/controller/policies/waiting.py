"""Where a job stands that has neither ended nor lost a pod, and what it is waiting for."""

from deepspeed_operator.api.status import Phase, Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.policies.storage import claim_advice
from dsjob_runtime.wire.report import Report

UNSCHEDULABLE = "Unschedulable"
QUOTA_EXCEEDED = "QuotaExceeded"
CREATE_REFUSED = "CreateRefused"
_IMAGE_WAITS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


def standing(job: Job, status: Status, crew: Crew, seen: Observed, report: Report | None) -> Status:
    def waiting(phase: Phase, cause: Cause) -> Status:
        recovering = status.phase == "Restarting" and phase != "Queued"
        return status.in_phase("Restarting" if recovering else phase, *cause)

    if crew.all_running:
        status = status.with_run(pods_started=True)
    if report and report.state in ("running", "succeeded", "failed"):
        some = status.run.members and f" on {len(status.run.members)} of {job.spec.workers} workers"
        message = f"The ranks are running{some or ''}"
        return status.in_phase("Running", "Running", message).with_run(setbacks=0)
    if report and report.state in ("restarting", "interrupted"):
        return status.in_phase("Restarting", "RestartingInPlace", report.message)
    if status.run.pods_started:
        if status.phase == "Running" or (status.phase == "Restarting" and not report):
            return status  # no news is not bad news: training does not depend on our polls
        news = report.message if report else seen.report_problem or "Waiting for the launcher"
        return waiting("Starting", Cause("Connecting", news))
    if seen.refusal and crew.vacant:
        return waiting("Pending", seen.refusal)
    if queued := _in_a_queue(job, crew):
        return waiting("Queued", queued)
    if obstacle := _obstacle(crew, seen):
        advice = claim_advice(job.spec, seen.claim_modes)
        return waiting("Pending", Cause(obstacle.reason, f"{obstacle.message} {advice}".strip()))
    # One status for the whole of an ordinary start, since each is a write.
    return waiting("Pending", Cause("Creating", "Waiting for the pods to start"))


def _in_a_queue(job: Job, crew: Crew) -> Cause | None:
    provider = job.scheduling.provider
    gated = any(pod.gated for pod in crew.members)
    unadmitted = not crew.members if provider == "kueue" else not any(p.node for p in crew.members)
    if not (gated or (provider and unadmitted)):
        return None
    words = next((pod.unschedulable for pod in crew.members if pod.unschedulable), None)
    waiting = f"Waiting for {provider or 'the scheduling gates'} to admit the job"
    return Cause("Queued", f"{waiting}: {words}" if words else waiting)


def _obstacle(crew: Crew, seen: Observed) -> Cause | None:
    if homeless := [pod for pod in crew.members if pod.unschedulable and not pod.node]:
        count = f"{len(homeless)} of {len(crew.slots)} pods"
        return Cause(UNSCHEDULABLE, f"No node for {count}: {homeless[0].unschedulable}")
    for pod in crew.members:
        if pod.waiting:
            # The kubelet goes back and forth between its words for an image that it can't pull.
            reason = (
                "ImageUnavailable" if pod.waiting.reason in _IMAGE_WAITS else pod.waiting.reason
            )
            return Cause(reason, f"Pod {pod.name}: {pod.waiting.message}")
    return seen.pod_warning
