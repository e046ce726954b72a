"""Making a job's objects, and putting the API server's refusal into a status's words."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from deepspeed_operator.controller import names
from deepspeed_operator.controller.api import Api, ApiError, path
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.children.gangs import pod_group
from deepspeed_operator.controller.children.pods import Pods
from deepspeed_operator.controller.children.support import support_objects
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Slot
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.policies.waiting import CREATE_REFUSED, QUOTA_EXCEEDED
from deepspeed_operator.controller.reconcile import Decision
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.controller.watching import refresh_pods
from dsjob_runtime import failures

T = TypeVar("T")

_AT_ONCE = 16


class Refused(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message[:2000])


class Creation:
    def __init__(
        self, api: Api, cache: Cache, job: Job, decision: Decision, settings: JobSettings
    ) -> None:
        self._api, self._cache, self._job = api, cache, job
        self._slots = decision.create_pods
        try:
            self._pods = Pods(job, decision.status, settings)
            renews, pods = decision.renew_group, self._pods
            self._group = pod_group(job, pods.launcher, pods.worker) if renews else None
            wanted = decision.create_support
            self._support = (
                support_objects(job, self._pods, settings.network_policy) if wanted else []
            )
        except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
            problem = f"A pod template, volume or resource is not as in a pod: {error!r}"
            raise Refused(failures.INVALID_SPEC, problem) from error

    async def make_support(self) -> None:
        await each(self._support, self._create)

    async def make_pods(self) -> None:
        """One pod goes first. What is wrong with it is wrong with all, and then none exists."""
        if group := self._group:  # the job may have been resized
            name = group["metadata"]["name"]
            await self._api.delete(path(group["apiVersion"], "PodGroup", self._job.namespace, name))
            await self._create(group)
        first, *rest = self._slots
        if None in rest and self._job.spec.launcher_template:
            await self._create(self._pods.manifest(None), dryRun="All")
        existed = [not await self._make_pod(first)]

        async def make(slot: Slot) -> None:
            # The other workers are like the first, and checking costs the API server a third more.
            query = {} if slot is None else {"fieldValidation": "Ignore"}
            existed.append(not await self._make_pod(slot, **query))

        # The launcher next: should it be refused, few GPUs are held for nothing.
        await each(sorted(rest, key=lambda slot: slot is not None), make)
        if any(existed):
            await refresh_pods(self._api, self._cache, self._job)

    async def _make_pod(self, slot: Slot, **query: str) -> bool:
        if made := await self._create(self._pods.manifest(slot), **query):
            self._cache.put_pod(made)
        return made is not None

    async def _create(self, manifest: dict[str, Any], **query: str) -> dict[str, Any] | None:
        try:
            return await self._api.create(manifest, **query)
        except ApiError as error:
            if error.code in (0, 409, 429):  # nothing that the job's owner could mend
                raise
            raise _refusal(manifest, error) from error


async def each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """A few at a time. After an error no more are begun, and those under way are let finish."""
    waiting = list(items)[::-1]

    async def work() -> None:
        while waiting:
            try:
                await act(waiting.pop())
            except Exception:
                waiting.clear()
                raise

    workers = [work() for _ in waiting[:_AT_ONCE]]
    for outcome in await asyncio.gather(*workers, return_exceptions=True):
        if outcome:
            raise outcome


def _refusal(manifest: dict[str, Any], error: ApiError) -> Refused:
    kind, words = manifest["kind"], error.message
    if "exceeded quota" in words:
        return Refused(QUOTA_EXCEEDED, words)
    if kind == "PodGroup" and error.code == 404:
        missing = f"The cluster has no PodGroup of {manifest['apiVersion']}"
        return Refused("SchedulerMissing", f"{missing}. Is spec.scheduling.provider installed?")
    # Admission webhooks and policies answer with these codes too, and they may change their minds.
    if kind == "Pod" and error.code in (400, 413, 422) and "denied" not in words:
        role = manifest["metadata"]["labels"][names.ROLE_LABEL]
        return Refused(failures.INVALID_SPEC, f"The {role} pod is not valid: {words}")
    return Refused(CREATE_REFUSED, f"Can't create a {kind}: {words}")
