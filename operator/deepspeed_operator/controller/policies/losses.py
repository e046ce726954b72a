"""A pod is lost: name the cause, and begin a new generation or give up."""

import dataclasses
from collections import Counter
from datetime import datetime, timedelta

from deepspeed_operator.api.status import Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed, Slot
from deepspeed_operator.controller.pod import Cause, Pod
from deepspeed_operator.controller.policies.outcome import DISMISSED, failed
from deepspeed_operator.controller.policies.reports import locate
from deepspeed_operator.controller.report import printable
from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.retry import pause_after
from dsjob_runtime.wire import exits

# The kubelet's verdicts that are the pod's own fault, unless it also marked a disruption.
_OWN_FAULTS = ("Evicted", "DeadlineExceeded", "InitFailed")


def give_up_on_pods(status: Status, seen: Observed) -> Observed:
    """Kubernetes would wait five more minutes for a silent node. But only the kubelet may be down,
    so a job whose launcher says that all is well is left alone."""
    report = (
        seen.report if seen.report and seen.report.generation == status.run.generation else None
    )
    troubled = (
        status.phase != "Running" or seen.report_problem or (report and report.state != "running")
    )

    def judged(pod: Pod) -> Pod:
        if pod.node_silent and troubled and not pod.exit:
            words = f"was on node {pod.node}, which stopped answering"
            return dataclasses.replace(pod, given_up=Cause(failures.NODE_LOST, words))
        stuck = report and pod.worker in report.stuck_workers
        if stuck or pod.uid in (status.run.condemned or ()):
            words = f"has ranks that can't be killed. Look at the GPUs and mounts of {pod.node}."
            return dataclasses.replace(pod, given_up=Cause(failures.HANG, words))
        return pod

    return dataclasses.replace(seen, pods=tuple(map(judged, seen.pods)))


def after_a_loss(job: Job, status: Status, crew: Crew, now: datetime) -> Status | None:
    if any(pod.exit and pod.exit.code in DISMISSED for pod in crew.workers):
        return None  # the launcher is about to give its verdict
    lost = [
        (pod, _diagnose(slot, pod))
        for slot in crew.needed
        if (not pod.alive if (pod := crew.slots[slot]) else status.run.pods_started)
    ]
    if not lost:
        return None
    # One fault is one retry, however many pods it took. The cluster's fault explains the others.
    pod, failure = min(lost, key=lambda loss: loss[1].reason not in failures.BLAMELESS)
    step, furthest = status.progress and status.progress.step, status.run.lost_at_step
    alike = status.last_failure and status.last_failure.reason == failure.reason
    # A script that tells of no steps may have been making progress. `train` would have told.
    stalled = (step or 0) <= (furthest or 0) and bool(step or job.spec.train)
    repeats = status.run.repeats + 1 if alike and stalled else 1
    verdict = job.policy.retry_policy().judge(failure, status.run.retries_spent, repeats)
    last_failure = locate(verdict.failure, crew, pod)
    if not verdict.retry:
        return failed(status, last_failure)
    # A replacement that dies before it has begun may do so for ever. An elastic job can do without.
    begun = status.run.pods_started or crew.all_workers_running
    members = usable_workers(job, crew) if job.spec.min_workers and not begun else None
    setbacks = status.run.setbacks + 1
    pause = pause_after(setbacks)
    reasons = dict(Counter(status.restarts_by_reason) + Counter([failure.reason]))
    return (
        next_generation(status, keep_workers=job.scheduling.provider != "kueue")
        .but(last_failure=last_failure, restarts=status.restarts + 1, restarts_by_reason=reasons)
        .in_phase("Restarting", failure.reason, failure.message)
        .with_run(
            retries_spent=verdict.retries_spent,
            setbacks=setbacks,
            repeats=repeats,
            members=members or None,
            condemned=[p.uid for p in (*crew.members, *crew.strangers) if p.given_up] or None,
            lost_at_step=max(step or 0, furthest or 0) or None,
            not_before=now + timedelta(seconds=pause) if pause else None,
        )
    )


def usable_workers(job: Job, crew: Crew) -> list[int]:
    """As many of those that run as the job can use. None if they are too few."""
    ready = [slot for slot in crew.slots if slot is not None and crew.is_running(slot)]
    while ready and not job.spec.can_run_on(len(ready)):
        ready.pop()
    return ready


def next_generation(status: Status, *, keep_workers: bool) -> Status:
    generation = status.run.generation + 1
    return status.with_run(
        generation=generation,
        oldest_generation=status.run.oldest_generation if keep_workers else generation,
        pods_started=False,
        notices_seen=0,
        holding_since=None,
        members=None,
        unfit_since=None,
        supported=True,
    )


def _diagnose(slot: Slot, pod: Pod | None) -> Failure:
    who = "The launcher" if slot is None else f"Worker {slot}"
    if pod and pod.given_up:
        return Failure(pod.given_up.reason, f"{who} {pod.given_up.message}")
    if pod and pod.disruption and pod.disruption.reason == "DeletionByPodGC":
        return Failure(failures.NODE_LOST, f"{who} was on a node that is gone, {pod.node}")
    if pod and pod.disruption:
        return Failure(failures.EVICTED, f"{who} was evicted: {pod.disruption.message}")
    if not pod or pod.deleted_by:
        return Failure(failures.EVICTED, f"{who} lost its pod, which was deleted")
    if pod.verdict:
        reason = failures.POD_FAILED if pod.verdict.reason in _OWN_FAULTS else failures.EVICTED
        return Failure(reason, f"{who} failed on its node: {pod.verdict.message}")
    if not pod.exit or pod.exit.code == exits.INTERRUPTED:
        return Failure(failures.EVICTED, f"{who} was shut down")

    code, words = pod.exit.code, printable(pod.exit.message).strip()[-2000:]
    if pod.exit.reason == "OOMKilled":
        advice = "Raise its memory limit." if slot is None else failures.MORE_HOST_MEMORY
        reason, what = failures.HOST_OUT_OF_MEMORY, f"ran out of host memory. {advice}"
    elif code == exits.UNUSABLE_IMAGE or (pod.exit.reason == "StartError" and "python3" in words):
        reason, what = (
            failures.UNUSABLE_IMAGE,
            "can't start: the image needs python3, 3.10 or later",
        )
    else:
        reason, what = failures.POD_FAILED, failures.describe_exit(code)
    return Failure(reason, f"{who} {what}", exit_code=code, log_tail=words)
