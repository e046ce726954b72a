"""One pass over a job: gather the facts, decide, store the status, and only then act."""

import logging
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import aiohttp

from deepspeed_operator.api import resource
from deepspeed_operator.api.status import Status
from deepspeed_operator.controller import inquiries, metrics
from deepspeed_operator.controller.api import Api, ApiError, deletion, path
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.children.support import support_references
from deepspeed_operator.controller.creating import Creation, Refused, each
from deepspeed_operator.controller.events import Events
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Crew, Observed
from deepspeed_operator.controller.pod import Cause, Pod
from deepspeed_operator.controller.policies.yielding import rival_of
from deepspeed_operator.controller.polling import Polling
from deepspeed_operator.controller.queue import WorkQueue
from deepspeed_operator.controller.reconcile import LOOK_AGAIN, Decision, is_drastic, reconcile
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.controller.watching import refresh_pods

logger = logging.getLogger(__name__)


@dataclass
class _Memo:
    """What we learnt by asking or acting. Losing it costs only asking again."""

    refusal: Cause | None = None
    pod_warning: Cause | None = None
    claim_modes: tuple[str, ...] | None = None
    supported: bool | None = None
    next_inquiry: float = 0


class Reconciler:
    def __init__(self, api: Api, http: aiohttp.ClientSession, settings: JobSettings) -> None:
        self.queue = WorkQueue()
        self.cache = Cache(self.queue.add)
        self.events = Events(api)
        self._api = api
        self._settings = settings
        self._polling = Polling(api, http, self.queue.add)
        self._memos: dict[str, _Memo] = {}

    async def keep_working(self) -> None:
        while True:
            uid = await self.queue.take()
            wake_at, failed = None, True
            try:
                with metrics.RECONCILE_SECONDS.time():
                    wake_at, failed = await self._pass(uid)
            except Exception as error:
                # A conflict only means that our copy of the job was behind.
                if not (isinstance(error, ApiError) and error.code in (404, 409)):
                    metrics.ERRORS.inc()
                    logger.error(
                        "Can't reconcile %s: %s",
                        uid,
                        error,
                        exc_info=not isinstance(error, ApiError),
                    )
            wake_in = (wake_at - datetime.now(UTC)).total_seconds() if wake_at else None
            self.queue.done(uid, wake_in=wake_in, failed=failed)

    async def _pass(self, uid: str) -> tuple[datetime | None, bool]:
        """When to look again, and whether the API server refused one of the job's objects."""
        if not (job := self.cache.jobs.get(uid)):
            self._memos.pop(uid, None)
            self._polling.follow(uid, "", None)
            return None, False
        memo = self._memos.setdefault(uid, _Memo())
        await self._inquire(job, memo)

        decision, now = self._decide(job, memo)
        if is_drastic(job.status, decision.status):
            await refresh_pods(self._api, self.cache, job)
            decision, now = self._decide(job, memo)
        if decision.status != job.status:
            await self._store(job, decision.status)
        for notice in decision.events:
            self.events.add(job, notice, now)
        self._follow_launcher(job, decision.status)

        await self._remove(job, decision, memo)
        refused = bool(decision.create_pods) and await self._create(job, decision, memo)
        if decision.status.run.generation != job.status.run.generation:
            memo.refusal = memo.pod_warning = None
        return decision.wake_at, refused

    async def _inquire(self, job: Job, memo: _Memo) -> None:
        waiting = not job.status.phase or job.status.run.waiting_since
        if waiting and not job.status.run.pods_started and time.monotonic() >= memo.next_inquiry:
            memo.claim_modes = memo.claim_modes or await inquiries.claim_modes(self._api, job)
            memo.pod_warning = await inquiries.pod_warning(
                self._api, job, self.cache.pods_of(job.uid)
            )
            memo.next_inquiry = time.monotonic() + LOOK_AGAIN.total_seconds() * 0.8

    def _decide(self, job: Job, memo: _Memo) -> tuple[Decision, datetime]:
        poll = self._polling.latest(job.uid)
        seen = Observed(
            pods=self.cache.pods_of(job.uid),
            report=poll.report if poll else None,
            report_problem=poll.problem if poll else None,
            refusal=memo.refusal,
            pod_warning=memo.pod_warning,
            claim_modes=memo.claim_modes,
            rival=rival_of(job, self.cache.wanting_room.values()),
            supported=memo.supported,
        )
        now = datetime.now(UTC).replace(microsecond=0)  # as precise as a status keeps it
        return reconcile(job, seen, self._settings, now), now

    async def _store(self, job: Job, status: Status) -> None:
        body = {
            "apiVersion": resource.API_VERSION,
            "kind": resource.KIND,
            "metadata": {"name": job.name, "uid": job.uid, "resourceVersion": str(job.version)},
            "status": status.as_json(),
        }
        self.cache.put_job(await self._api.call("PUT", _job_path(job) + "/status", body), ours=True)
        if status.start_time and not job.status.start_time:
            metrics.START_SECONDS.observe((status.start_time - job.created).total_seconds())
        if status.run.generation != job.status.run.generation:
            self.queue.add(job.uid)

    def _follow_launcher(self, job: Job, status: Status) -> None:
        launcher = Crew(self.cache.pods_of(job.uid), 0, status.run).launcher
        listening = launcher and launcher.running and launcher.address and not status.finished
        self._polling.follow(job.uid, job.namespace, launcher if listening else None)

    async def _remove(self, job: Job, decision: Decision, memo: _Memo) -> None:
        async def delete_pod(pod: Pod) -> None:
            where = path("v1", "Pod", job.namespace, pod.name)
            if dying := await self._api.delete(where, uid=pod.uid):
                self.cache.put_pod(dying)
            else:
                self.cache.drop_pod(job.uid, pod.uid)

        await each(decision.delete_pods, delete_pod)
        if decision.delete_job:
            # The version too: its time to live may have been raised a moment ago.
            await self._api.call(
                "DELETE", _job_path(job), deletion(uid=job.uid, resourceVersion=str(job.version))
            )
        elif decision.remove_support:
            memo.supported = None
            await each(support_references(job), self._delete_object)
            memo.supported = False
            self.queue.add(job.uid)

    async def _delete_object(self, body: dict[str, Any]) -> None:
        namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
        await self._api.delete(path(body["apiVersion"], body["kind"], namespace, name))

    async def _create(self, job: Job, decision: Decision, memo: _Memo) -> bool:
        try:
            creation = Creation(self._api, self.cache, job, decision, self._settings)
            if decision.create_support:
                memo.supported = None
                await creation.make_support()
                memo.supported = True
            await creation.make_pods()
        except Refused as refused:
            memo.refusal = refused.cause
        else:
            memo.refusal = None
        return memo.refusal is not None


def _job_path(job: Job) -> str:
    return path(resource.API_VERSION, resource.KIND, job.namespace, job.name)
