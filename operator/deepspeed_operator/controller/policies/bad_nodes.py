"""Move a job's workers off faulty nodes, and keep status.avoidedNodes.

The launcher's report is untrusted, so it names workers: a job can blame only nodes that it ran on.
"""

from collections.abc import Iterable
from datetime import datetime

from deepspeed_operator.api.status import NodeFault, Status
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import JobPods
from deepspeed_operator.controller.policies.generations import count_restart, next_generation
from dsjob_runtime.wire.report import Report

_MAX_AVOIDED_NODES = 64  # each one is a requirement in every new pod


def avoid(status: Status, nodes: Iterable[str], now: datetime, *, suspected: bool) -> Status:
    """Add nodes to those that the job avoids, for a failure of its last attempt."""
    faults = {fault.node: fault for fault in status.run.faults or ()}
    for node in nodes:
        earlier = faults.pop(node, None)
        is_suspected = suspected and (not earlier or earlier.suspected)
        attempt = status.run.attempts
        faults[node] = NodeFault(node=node, time=now, attempt=attempt, suspected=is_suspected)
    return _with_faults(status, list(faults.values())[-_MAX_AVOIDED_NODES:])


def replace_workers(
    status: Status, job_pods: JobPods, report: Report | None, now: datetime
) -> Status | None:
    """Start a generation without the workers that the launcher wants moved, if there are any."""
    if not (report and report.state == "restarting" and report.replacement and report.failure):
        return None
    slots = map(job_pods.slots.get, report.replacement.workers)
    nodes = {pod.uid: pod.node for pod in slots if pod and pod.node}
    if not nodes:
        return None
    names = sorted(set(nodes.values()))
    status = avoid(status, names, now, suspected=not report.replacement.certain)
    unscheduled = [pod.uid for pod in job_pods.workers if not pod.node]  # they would go there too
    message = f"Moving {len(nodes)} worker(s) away from {', '.join(names)}"
    status = count_restart(next_generation(status, keep_workers=True), report.failure.reason)
    status = _replacing(status, job_pods, [*nodes, *unscheduled])
    return status.in_phase("Restarting", "ReplacingWorker", message)


def clear_nodes(job: Job, status: Status, report: Report | None) -> Status:
    """Stop avoiding the nodes that the user has cleared, or that were blamed in error."""
    withdrawn = report.history.withdrawn if report and report.history else ()
    kept = [
        fault
        for fault in status.run.faults or ()
        if fault.attempt not in withdrawn and fault.node in (status.avoided_nodes or ())
    ]
    if job.clear_request not in (None, status.run.cleared):
        kept = []
    return _with_faults(status, kept).with_run(cleared=job.clear_request)


def clear_suspects(status: Status) -> Status:
    """Withdraw the suspicions of a job that has failed, since moving did not help it."""
    return _with_faults(status, [f for f in status.run.faults or () if not f.suspected])


def renew_pending_workers(before: Status, status: Status, job_pods: JobPods) -> Status | None:
    """Replace the unscheduled workers if nodes were cleared, since a pod's affinity is fixed."""
    pending = [pod.uid for pod in job_pods.workers if not pod.node]
    if not pending or before.run.faults == status.run.faults:
        return None
    if not status.run.pods_started:  # otherwise they are on standby, and the ranks can go on
        status = next_generation(status, keep_workers=True)
    return _replacing(status, job_pods, pending)


def _replacing(status: Status, job_pods: JobPods, uids: list[str]) -> Status:
    still_there = [pod.uid for pod in job_pods.stale_pods if pod.uid in (status.run.replaced or ())]
    return status.with_run(replaced=[*still_there, *uids])


def _with_faults(status: Status, faults: list[NodeFault]) -> Status:
    nodes = [fault.node for fault in faults]
    return status.but(avoided_nodes=nodes or None).with_run(faults=faults or None)
