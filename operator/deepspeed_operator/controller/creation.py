"""Create a job's objects, and turn the API server's rejections into status reasons."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from deepspeed_operator.controller import names
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.children.gang_scheduling import pod_group
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.children.support import support_objects
from deepspeed_operator.controller.informer import refresh_pods
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import Slot
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.policies.phase import CREATE_REFUSED, QUOTA_EXCEEDED
from deepspeed_operator.controller.reconcile import Decision
from deepspeed_operator.controller.settings import JobSettings
from deepspeed_operator.kube import ClusterError, path
from dsjob_runtime import failures

T = TypeVar("T")

_MAX_CONCURRENCY = 16


class CreateError(Exception):
    """One of a job's objects could not be created. `cause` goes into the status."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(reason, message[:2000])


class Creator:
    """Creates the objects that one Decision asks for."""

    def __init__(
        self, api: Api, cache: Cache, job: Job, decision: Decision, settings: JobSettings
    ) -> None:
        self._api, self._cache, self._job = api, cache, job
        self._slots = decision.create_pods
        try:
            self._pods = PodBuilder(job, decision.status, settings)
            self._group = None
            if decision.renew_group:
                self._group = pod_group(job, self._pods.launcher, self._pods.worker)
            self._support = []
            if decision.create_support:
                self._support = support_objects(job, self._pods, settings.network_policy)
        except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
            problem = f"A pod template, volume or resource is malformed: {error!r}"
            raise CreateError(failures.INVALID_SPEC, problem) from error

    async def create_support(self) -> None:
        await run_concurrently(self._support, self._create)

    async def create_pods(self) -> None:
        """Create the pods, one alone first, so that an error common to all leaves none behind."""
        if group := self._group:  # the job may have been resized
            name = group["metadata"]["name"]
            await self._api.delete(path(group["apiVersion"], "PodGroup", self._job.namespace, name))
            await self._create(group)
        first, *rest = self._slots
        if None in rest and self._job.spec.launcher_template:
            await self._create(self._pods.manifest(None), dryRun="All")
        existed = [not await self._create_pod(first)]

        async def create(slot: Slot) -> None:
            # Workers match the first pod, and field validation costs the API server a third more.
            query = {} if slot is None else {"fieldValidation": "Ignore"}
            existed.append(not await self._create_pod(slot, **query))

        # The launcher goes next, so that few GPUs are held in vain if it is rejected.
        await run_concurrently(sorted(rest, key=lambda slot: slot is not None), create)
        if any(existed):
            await refresh_pods(self._api, self._cache, self._job)

    async def _create_pod(self, slot: Slot, **query: str) -> bool:
        """Create a pod, and return False if it already existed."""
        if created := await self._create(self._pods.manifest(slot), **query):
            self._cache.put_pod(created)
        return created is not None

    async def _create(self, manifest: dict[str, Any], **query: str) -> dict[str, Any] | None:
        try:
            return await self._api.create(manifest, **query)
        except ClusterError as error:
            if error.code in (0, 409, 429):  # transient, and nothing that the user could fix
                raise
            raise _create_error(manifest, error) from error


async def run_concurrently(items: Iterable[T], action: Callable[[T], Awaitable[object]]) -> None:
    """Run `action` on the items with bounded concurrency.

    After an error, no more are started and those in flight are left to finish.
    """
    pending = list(items)[::-1]

    async def work() -> None:
        while pending:
            try:
                await action(pending.pop())
            except Exception:
                pending.clear()
                raise

    workers = [work() for _ in pending[:_MAX_CONCURRENCY]]
    for error in await asyncio.gather(*workers, return_exceptions=True):
        if error:
            raise error


def _create_error(manifest: dict[str, Any], error: ClusterError) -> CreateError:
    kind, message = manifest["kind"], str(error)
    if "exceeded quota" in message:
        return CreateError(QUOTA_EXCEEDED, message)
    if kind == "PodGroup" and error.code == 404:
        missing = f"The cluster has no PodGroup of {manifest['apiVersion']}"
        return CreateError("SchedulerMissing", f"{missing}. Is spec.scheduling.provider installed?")
    # Admission webhooks and policies return these codes too, and their denials may be temporary.
    if kind == "Pod" and error.code in (400, 413, 422) and "denied" not in message:
        role = manifest["metadata"]["labels"][names.ROLE_LABEL]
        return CreateError(failures.INVALID_SPEC, f"The {role} pod is not valid: {message}")
    return CreateError(CREATE_REFUSED, f"Can't create a {kind}: {message}")
