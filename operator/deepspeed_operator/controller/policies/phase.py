"""Set the phase of a job that has neither finished nor lost a pod, and what it is waiting for."""

from deepspeed_operator.api.status import Phase, Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import QUEUED, UNSCHEDULABLE, JobPods, Observed
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.policies.storage import claim_advice
from dsjob_runtime.wire.report import Report

_PREDECESSOR = Cause(
    "WaitingForPredecessor", "Waiting for the ranks of an earlier job to leave the output folder"
)
_IMAGE_PULL_REASONS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")


def update_phase(
    job: Job, status: Status, job_pods: JobPods, observed: Observed, report: Report | None
) -> Status:
    def waiting(phase: Phase, cause: Cause) -> Status:
        if status.avoided_nodes and (phase == "Queued" or cause.reason == UNSCHEDULABLE):
            note = f"It avoids {len(status.avoided_nodes)} node(s): see status.avoidedNodes."
            cause = Cause(cause.reason, f"{cause.message.rstrip('.')}. {note}")
        recovering = status.phase == "Restarting" and phase != "Queued"
        return status.in_phase("Restarting" if recovering else phase, *cause)

    if job_pods.all_running:
        status = status.with_run(pods_started=True, recovering=False, stalls=0)
    if report and report.state in ("running", "succeeded", "failed"):
        subset = (
            status.run.members and f" on {len(status.run.members)} of {job.spec.workers} workers"
        )
        message = f"The ranks are running{subset or ''}"
        return status.in_phase("Running", "Running", message).with_run(setbacks=0)
    if report and report.state in ("restarting", "interrupted"):
        return status.in_phase("Restarting", "RestartingInPlace", report.message)
    if status.run.pods_started:
        if status.phase == "Running" or (status.phase == "Restarting" and not report):
            return status  # training does not depend on our polls, so a missing report is fine
        message = report.message if report else observed.report_error or "Waiting for the launcher"
        return waiting("Starting", Cause("Connecting", message))
    turn = observed.turn
    if turn and turn.action == "check" and status.phase in ("Queued", "Pending"):
        return status
    if turn and turn.cause:
        if turn.position:
            return waiting("Queued", turn.cause).but(queue_position=turn.position)
        return waiting("Pending", turn.cause)
    if observed.predecessor and job_pods.missing:
        return waiting("Pending", _PREDECESSOR)
    if observed.create_error and job_pods.missing:
        return waiting("Pending", observed.create_error)
    if queued := _queued_cause(job, status, job_pods, observed):
        return waiting("Queued", queued)
    if blocker := _pending_cause(job_pods, observed):
        advice = claim_advice(job.spec, observed.claim_modes)
        return waiting("Pending", Cause(blocker.reason, f"{blocker.message} {advice}".strip()))
    # A normal start has a single status throughout, since each change is a write.
    return waiting("Pending", Cause("Creating", "Waiting for the pods to start"))


def _queued_cause(job: Job, status: Status, job_pods: JobPods, observed: Observed) -> Cause | None:
    provider = job.scheduling.provider
    if provider == "kueue" and status.run.recovering:  # its group still has its quota
        return None
    gated = any(pod.gated for pod in job_pods.current)
    unadmitted = (
        not job_pods.current if provider == "kueue" else not any(p.node for p in job_pods.current)
    )
    if not (gated or (provider and unadmitted)):
        return None
    detail = next((pod.unschedulable for pod in job_pods.current if pod.unschedulable), None)
    reason = QUEUED
    if observed.workload and (kueue := observed.workload.waiting):
        reason, detail = "Inadmissible" if kueue.reason == "Inadmissible" else QUEUED, kueue.message
    waiting = f"Waiting for {provider or 'the scheduling gates'} to admit the job"
    return Cause(reason, f"{waiting}: {detail}" if detail else waiting)


def _pending_cause(job_pods: JobPods, observed: Observed) -> Cause | None:
    if unschedulable := [pod for pod in job_pods.current if pod.unschedulable and not pod.node]:
        count = f"{len(unschedulable)} of {len(job_pods.slots)} pods"
        return Cause(UNSCHEDULABLE, f"No node for {count}: {unschedulable[0].unschedulable}")
    for pod in job_pods.current:
        if pod.waiting:
            # The kubelet alternates between several reasons for an image that it can't pull.
            reason = (
                "ImageUnavailable"
                if pod.waiting.reason in _IMAGE_PULL_REASONS
                else pod.waiting.reason
            )
            return Cause(reason, f"Pod {pod.name}: {pod.waiting.message}")
    return observed.pod_warning
