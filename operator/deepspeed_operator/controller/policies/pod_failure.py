"""Handle a failed or lost pod: find the cause, then start a new generation or fail the job."""

import dataclasses
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods, Observed, Slot
from deepspeed_operator.controller.pod import Cause, Pod
from deepspeed_operator.controller.policies.bad_nodes import avoid
from deepspeed_operator.controller.policies.completion import FINAL_EXIT_CODES, failed
from deepspeed_operator.controller.policies.generations import count_restart, next_generation
from deepspeed_operator.controller.policies.reports import history, to_last_failure, with_history
from deepspeed_operator.controller.report import printable
from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.retry import MAX_MOVES, backoff_seconds
from dsjob_runtime.wire import exits
from dsjob_runtime.wire.report import Move

# The kubelet's failure reasons that are the pod's fault, unless it also marked a disruption.
_POD_FAULTS = ("Evicted", "DeadlineExceeded", "InitFailed")


def abandon_lost_pods(status: Status, observed: Observed) -> Observed:
    """Mark the pods on unreachable nodes, or with unkillable ranks, as abandoned.

    Kubernetes would wait five more minutes for an unreachable node. But only its kubelet may be
    down, so a job whose launcher reports no problem is left alone.
    """
    report = observed.report
    if report and report.generation != status.run.generation:
        report = None
    unhealthy = (
        status.phase != "Running" or observed.report_error or (report and report.state != "running")
    )

    def mark(pod: Pod) -> Pod:
        if pod.node_unreachable and unhealthy and not pod.exit:
            message = f"was on node {pod.node}, which became unreachable"
            return dataclasses.replace(pod, abandoned=Cause(failures.NODE_LOST, message))
        stuck = report and pod.worker in report.stuck_workers
        if stuck or pod.uid in (status.run.condemned or ()):
            message = f"has ranks that can't be killed. Check the GPUs and mounts of {pod.node}."
            return dataclasses.replace(pod, abandoned=Cause(failures.HANG, message))
        return pod

    return dataclasses.replace(observed, pods=tuple(map(mark, observed.pods)))


def handle_pod_failure(job: Job, status: Status, job_pods: JobPods, now: datetime) -> Status | None:
    """Return the Restarting or Failed status if a required pod failed, and otherwise None."""
    if any(pod.exit and pod.exit.code in FINAL_EXIT_CODES for pod in job_pods.workers):
        return None  # the launcher is about to report the final result
    lost = []
    for slot in job_pods.required:
        pod = job_pods.slots[slot]
        is_lost = not pod.alive if pod else status.run.pods_started
        if is_lost:
            lost.append((pod, _diagnose(slot, pod)))
    if not lost:
        return None
    # One failure costs one retry, however many pods it took down. If one cause is the cluster's, it
    # explains the others.
    pod, failure = min(lost, key=lambda loss: loss[1].reason not in failures.BLAMELESS)
    step = status.progress and status.progress.step
    furthest = status.run.lost_at_step
    same_reason = status.last_failure and status.last_failure.reason == failure.reason
    # A script that reports no steps may still have made progress. `train` always reports them.
    stalled = (step or 0) <= (furthest or 0) and bool(step or job.spec.train)
    repeats = status.run.repeats + 1 if same_reason and stalled else 1
    node, past = pod.node if pod else None, history(status)
    can_replace = bool(node) and len(past.moves) < MAX_MOVES
    policy = job.policy.retry_policy()
    decision = policy.decide(failure, status.run.retries_spent, repeats, can_replace)
    last_failure = to_last_failure(decision.failure, job_pods, pod)
    if not decision.retry:
        return failed(status, last_failure)
    if decision.replace:
        past.moves.append(Move(status.run.attempts))
    if decision.retries_spent > status.run.retries_spent:
        past.progress_seconds = 0
    status = with_history(status, past)
    if node and (decision.replace or failure.reason == failures.HANG):  # its ranks can't be killed
        status = avoid(status, [node], now, suspected=True)
    # A replacement pod that dies before starting may do so forever. An elastic job can skip it.
    started = status.run.pods_started or job_pods.all_workers_running
    members = usable_workers(job, job_pods) if job.spec.min_workers and not started else None
    abandoned = [p.uid for p in job_pods.current + job_pods.stale_pods if p.abandoned]
    setbacks = status.run.setbacks + 1
    pause = backoff_seconds(setbacks)
    return (
        count_restart(next_generation(status, keep_workers=True), failure.reason)
        .but(last_failure=last_failure)
        .in_phase("Restarting", failure.reason, failure.message)
        .with_run(
            retries_spent=decision.retries_spent,
            setbacks=setbacks,
            repeats=repeats,
            members=members or None,
            condemned=abandoned or None,
            lost_at_step=max(step or 0, furthest or 0) or None,
            not_before=now + timedelta(seconds=pause) if pause else None,
        )
    )


def usable_workers(job: Job, job_pods: JobPods) -> list[int]:
    """Return as many of the running workers as the job can use, or [] if there are too few."""
    ready = [slot for slot in job_pods.slots if slot is not None and job_pods.is_running(slot)]
    while ready and not job.spec.can_run_on(len(ready)):
        ready.pop()
    return ready


def _diagnose(slot: Slot, pod: Pod | None) -> Failure:
    """Return why the pod in a slot failed or is missing."""
    who = "The launcher" if slot is None else f"Worker {slot}"
    if pod and pod.abandoned:
        return Failure(pod.abandoned.reason, f"{who} {pod.abandoned.message}")
    if pod and pod.disruption and pod.disruption.reason == "DeletionByPodGC":
        return Failure(failures.NODE_LOST, f"{who} was on a node that is gone, {pod.node}")
    if pod and pod.kueue_eviction:
        reason, message = pod.kueue_eviction
        return Failure(failures.EVICTED, f"{who} was evicted by Kueue ({reason}): {message}")
    if pod and pod.disruption:
        return Failure(failures.EVICTED, f"{who} was evicted: {pod.disruption.message}")
    if not pod or pod.deletion_time:
        return Failure(failures.EVICTED, f"{who} lost its pod, which was deleted")
    if pod.kubelet_failure:
        reason = (
            failures.POD_FAILED if pod.kubelet_failure.reason in _POD_FAULTS else failures.EVICTED
        )
        return Failure(reason, f"{who} failed on its node: {pod.kubelet_failure.message}")
    if not pod.exit or pod.exit.code == exits.INTERRUPTED:
        return Failure(failures.EVICTED, f"{who} was shut down")

    code, message = pod.exit.code, printable(pod.exit.message).strip()[-2000:]
    if pod.exit.reason == "OOMKilled":
        advice = "Raise its memory limit." if slot is None else failures.MORE_HOST_MEMORY
        reason, what = failures.HOST_OUT_OF_MEMORY, f"ran out of host memory. {advice}"
    elif code == exits.UNUSABLE_IMAGE or (pod.exit.reason == "StartError" and "python3" in message):
        reason = failures.UNUSABLE_IMAGE
        what = "can't start: the image needs python3, 3.10 or later"
    else:
        reason, what = failures.POD_FAILED, failures.describe_exit(code)
    return Failure(reason, f"{who} {what}", exit_code=code, log_tail=message)
