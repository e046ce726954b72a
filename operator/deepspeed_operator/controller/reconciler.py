"""The reconcile loop: observe a job, decide, store the status, and only then act."""

import asyncio
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import aiohttp

from deepspeed_operator.api import resource
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller import metrics, names
from deepspeed_operator.controller.actions import Decision
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.children.gang_scheduling import KUEUE_VERSION, kueue_group
from deepspeed_operator.controller.children.support import support_references
from deepspeed_operator.controller.creation import CreateError, Creator, run_concurrently
from deepspeed_operator.controller.events import Events
from deepspeed_operator.controller.gpu_meter import GpuMeter
from deepspeed_operator.controller.informer import refresh_pods
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.mirror import Mirror
from deepspeed_operator.controller.node_faults import NodeFaults
from deepspeed_operator.controller.observed import JobPods, Observed
from deepspeed_operator.controller.planner import Planner
from deepspeed_operator.controller.pod import Cause, Pod
from deepspeed_operator.controller.policies.kueue import parse_workload
from deepspeed_operator.controller.poller import ReportPoller
from deepspeed_operator.controller.queue import WorkQueue
from deepspeed_operator.controller.reconcile import (
    REQUEUE_INTERVAL,
    is_disruptive,
    reconcile,
    reconcile_deleted,
)
from deepspeed_operator.controller.settings import Settings
from deepspeed_operator.kube import Body, ClusterError, delete_options, path

logger = logging.getLogger(__name__)


@dataclass
class _JobState:
    """What was learned about a job from API calls. If it is lost, the calls are repeated."""

    create_error: Cause | None = None
    pod_warning: Cause | None = None
    claim_modes: tuple[str, ...] | None = None
    supported: bool | None = None
    limit_ranges: Sequence[Body] = ()
    next_lookup: float = 0


class Reconciler:
    """Takes jobs from the work queue and reconciles them. `run` may run many times at once."""

    def __init__(self, api: Api, http: aiohttp.ClientSession, settings: Settings) -> None:
        self.queue = WorkQueue()
        self.cache = Cache(self._on_change, on_write=lambda uid: self._planner.note_change(uid))
        self.events = Events(api, is_busy=lambda: bool(self.queue))
        self.gpus = GpuMeter(api, self.cache, self.queue.add)
        self.node_faults = NodeFaults(settings.jobs.bad_nodes.remember_seconds)
        self._api = api
        self._settings = settings.jobs
        self._planner = Planner(api, self.cache, settings, self.queue.add)
        self._workloads = {
            scope: Mirror(api, path(KUEUE_VERSION, "Workload", scope), parse_workload)
            for scope in [*settings.namespaces] or [""]
        }
        self._poller = ReportPoller(api, http, self.queue.add)
        self._states: dict[str, _JobState] = {}

    async def observe_cluster(self) -> None:
        """Keep the jobs' turns and Workloads current."""
        mirrors = [*self._planner.mirrors, *self._workloads.values()]
        await asyncio.gather(self._planner.run(), *(mirror.run() for mirror in mirrors))

    def _on_change(self, uid: str) -> None:
        self._planner.note_change(uid)
        self.queue.add(uid)

    async def run(self) -> None:
        while True:
            uid = await self.queue.take()
            wake_at, failed = None, True
            try:
                with metrics.RECONCILE_SECONDS.time():
                    wake_at, failed = await self._reconcile_once(uid)
            except Exception as error:
                # A conflict only means that the cached job was stale.
                if not (isinstance(error, ClusterError) and error.code in (404, 409)):
                    metrics.ERRORS.inc()
                    logger.error(
                        "Can't reconcile %s: %s",
                        uid,
                        error,
                        exc_info=not isinstance(error, ClusterError),
                    )
            wake_in = (wake_at - datetime.now(UTC)).total_seconds() if wake_at else None
            self.queue.done(uid, wake_in=wake_in, failed=failed)

    async def _reconcile_once(self, uid: str) -> tuple[datetime | None, bool]:
        """Return when to requeue the job, and whether one of its objects was rejected."""
        await self.gpus.track(uid)
        if not (job := self.cache.jobs.get(uid)):
            self._states.pop(uid, None)
            self._poller.follow(uid, "", None)
            pods = self.cache.pods_of(uid)
            decision = reconcile_deleted(pods, datetime.now(UTC))
            await self._delete_workloads(pods, decision)
            return decision.wake_at, False
        state = self._states.setdefault(uid, _JobState())
        await self._look_up_blockers(job, state)

        await self._planner.catch_up(job)
        decision, now = self._decide(job, state)
        if is_disruptive(job.status, decision.status):
            await refresh_pods(self._api, self.cache, job)
            decision, now = self._decide(job, state)
        if decision.status != job.status:
            await self._store(job, decision.status)
        for notice in decision.events:
            self.events.add(job, notice, now)
        self._follow_launcher(job, decision.status)
        self.node_faults.note(replace(job, status=decision.status))

        await self._remove(job, decision, state)
        creates = decision.create_pods or decision.group_survivors is not None
        rejected = bool(creates) and await self._create(job, decision, state)
        if decision.status.run.generation != job.status.run.generation:
            state.create_error = state.pod_warning = None
        if decision.update_limits:
            await self._update_limits(*decision.update_limits)
        return decision.wake_at, rejected

    async def _look_up_blockers(self, job: Job, state: _JobState) -> None:
        """Refresh what may block a waiting job but does not show in its pods' status."""
        waiting = not job.status.phase or job.status.run.waiting_since
        if waiting and not job.status.run.pods_started and time.monotonic() >= state.next_lookup:
            state.claim_modes = state.claim_modes or await _fetch_claim_modes(self._api, job)
            if not self.queue:  # listing Events is slow, and creating pods matters more
                pods = self.cache.pods_of(job.uid)
                state.pod_warning = await _fetch_pod_warning(self._api, job, pods)
            state.next_lookup = time.monotonic() + REQUEUE_INTERVAL.total_seconds() * 0.8

    def _decide(self, job: Job, state: _JobState) -> tuple[Decision, datetime]:
        poll = self._poller.latest(job.uid)
        dry_run = self._planner.dry_runs.get(job.uid)
        workloads = self._workloads.get(job.namespace) or self._workloads[""]
        now = datetime.now(UTC).replace(microsecond=0)  # the precision of a stored timestamp
        observed = Observed(
            pods=self.cache.pods_of(job.uid),
            holdings=self.gpus.holdings(job.uid) or (),
            report=poll.report if poll else None,
            report_error=poll.error if poll else None,
            create_error=state.create_error,
            pod_warning=state.pod_warning,
            claim_modes=state.claim_modes,
            turn=self._planner.turns.get(job.uid),
            predecessor=any(pod.may_run_ranks(now) for pod in self.cache.predecessors(job)),
            kueue_queue=dry_run.kueue_queue if dry_run else None,
            workload=workloads.items.get((job.namespace, kueue_group(job, job.status.run))),
            supported=state.supported,
        )
        return reconcile(job, observed, self._settings, now), now

    async def _store(self, job: Job, status: Status) -> None:
        body = {
            "apiVersion": resource.API_VERSION,
            "kind": resource.KIND,
            "metadata": {"name": job.name, "uid": job.uid, "resourceVersion": str(job.version)},
            "status": status.as_json(),
        }
        location = f"{_job_path(job)}/status"
        stored = await self._api.call("PUT", location, body, fieldValidation="Ignore")
        self.cache.put_job(stored, ours=True)
        if status.start_time and not job.status.start_time:
            metrics.START_SECONDS.observe((status.start_time - job.created).total_seconds())
        if status.run.generation != job.status.run.generation:
            self.queue.add(job.uid)

    def _follow_launcher(self, job: Job, status: Status) -> None:
        launcher = JobPods(self.cache.pods_of(job.uid), 0, status.run).launcher
        listening = launcher and launcher.running and launcher.address and not status.finished
        self._poller.follow(job.uid, job.namespace, launcher if listening else None)

    async def _update_limits(self, launcher: Pod, limits: str) -> None:
        location = path("v1", "Pod", launcher.namespace, launcher.name)
        patch = {"metadata": {"annotations": {names.LIMITS_ANNOTATION: limits}}}
        self.cache.put_pod(await self._api.call("PATCH", location, patch))

    async def _remove(self, job: Job, decision: Decision, state: _JobState) -> None:
        async def delete_pod(pod: Pod) -> None:
            pod_path = path("v1", "Pod", job.namespace, pod.name)
            if terminating := await self._api.delete(pod_path, uid=pod.uid):
                self.cache.put_pod(terminating)
            else:
                self.cache.drop_pod(job.uid, pod.uid)

        await run_concurrently(decision.delete_pods, delete_pod)
        await self._delete_workloads(self.cache.pods_of(job.uid), decision)
        if decision.delete_job:
            # Check the version too: the TTL may have just been raised.
            await self._api.call(
                "DELETE",
                _job_path(job),
                delete_options(uid=job.uid, resourceVersion=str(job.version)),
            )
        elif decision.remove_support:
            state.supported = None
            await run_concurrently(support_references(job), self._delete_object)
            state.supported = False
            self.queue.add(job.uid)

    async def _delete_workloads(self, pods: tuple[Pod, ...], decision: Decision) -> None:
        namespaces = {pod.kueue_group: pod.namespace for pod in pods}
        for name in namespaces.keys() & decision.delete_workloads:
            await self._api.delete(path(KUEUE_VERSION, "Workload", namespaces[name], name))

    async def _delete_object(self, body: dict[str, Any]) -> None:
        namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
        await self._api.delete(path(body["apiVersion"], body["kind"], namespace, name))

    async def _create(self, job: Job, decision: Decision, state: _JobState) -> bool:
        """Create the decision's objects, and return whether one was rejected."""
        dry_run = self._planner.dry_runs.get(job.uid)
        state.limit_ranges = dry_run.limit_ranges if dry_run else state.limit_ranges
        job = replace(job, status=decision.status)
        try:
            bad_nodes = self.node_faults.nodes(datetime.now(UTC))
            creator = Creator(
                self._api, self.cache, job, decision, self._settings, state.limit_ranges, bad_nodes
            )
            if decision.create_support:
                state.supported = None
                await creator.create_support()
                state.supported = True
            else:
                await creator.update_group()
            await creator.create_pods()
        except CreateError as rejected:
            self._planner.repeat_dry_run(job.uid)
            state.create_error = rejected.cause
        else:
            state.create_error = None
        return state.create_error is not None


async def _fetch_claim_modes(api: Api, job: Job) -> tuple[str, ...] | None:
    """Return the access modes of the claim, if several workers share one."""
    if not job.spec.storage or job.spec.workers == 1:
        return None
    claim_name = job.spec.storage.claim_name
    claim = await api.get(path("v1", "PersistentVolumeClaim", job.namespace, claim_name))
    return tuple(claim["spec"]["accessModes"]) if claim else None


async def _fetch_pod_warning(api: Api, job: Job, pods: tuple[Pod, ...]) -> Cause | None:
    """Return a stuck pod's latest warning. Attach and mount failures show only in Events."""
    stuck = next((p for p in pods if p.node and p.alive and not (p.running or p.waiting)), None)
    if not stuck:
        return None
    selector = f"involvedObject.uid={stuck.uid},reason!=FailedScheduling,reason!=Scheduled"
    found = await api.call("GET", path("v1", "Event", job.namespace), fieldSelector=selector)
    # A transient warning is followed by a Normal Event, such as an image pull.
    events = [event for event in found["items"] if event.get("lastTimestamp")]
    latest = max(events, key=lambda e: (e["lastTimestamp"], e["type"] == "Normal"), default=None)
    if not latest or latest["type"] != "Warning":
        return None
    return Cause(latest["reason"], f"Pod {stuck.name}: {latest['message']}")


def _job_path(job: Job) -> str:
    return path(resource.API_VERSION, resource.KIND, job.namespace, job.name)
