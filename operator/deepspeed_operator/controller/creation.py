"""Create a job's objects, and turn the API server's rejections into status reasons."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from deepspeed_operator.controller import names
from deepspeed_operator.controller.actions import Decision
from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.cache import Cache
from deepspeed_operator.controller.children.gang_scheduling import pod_group
from deepspeed_operator.controller.children.pods import PodBuilder
from deepspeed_operator.controller.children.support import support_objects
from deepspeed_operator.controller.informer import refresh_pods
from deepspeed_operator.controller.job import Job
from deepspeed_operator.controller.observed import CREATE_REFUSED, QUOTA_EXCEEDED, Slot
from deepspeed_operator.controller.pod import Cause
from deepspeed_operator.controller.settings import JobSettings, UnknownPreset
from deepspeed_operator.kube import Body, ClusterError, NotFound, path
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
        self,
        api: Api,
        cache: Cache,
        job: Job,
        decision: Decision,
        settings: JobSettings,
        limit_ranges: Sequence[Body],
        bad_nodes: Sequence[str],
    ) -> None:
        self._api, self._cache, self._job, self._decision = api, cache, job, decision
        with malformed_as_error():
            self._pods = PodBuilder(job, decision.status, settings, limit_ranges, bad_nodes)
            survivors = decision.group_survivors or 0
            self._group = pod_group(job, self._pods.launcher, self._pods.worker, survivors)
            self._support = []
            if decision.create_support:
                self._support = support_objects(job, self._pods, settings.network_policy)

    async def create_support(self) -> None:
        await run_concurrently(self._support, lambda manifest: create(self._api, manifest))

    async def update_group(self) -> None:
        """Bring the PodGroup in line with a new size, or with the workers that the job has."""
        if not (group := self._group):
            return
        name = group["metadata"]["name"]
        location = path(group["apiVersion"], "PodGroup", self._job.namespace, name)
        if self._decision.renew_group:
            await self._api.delete(location)
            await create(self._api, group)
        elif self._decision.group_survivors is not None:
            with contextlib.suppress(NotFound):
                await self._api.call("PATCH", location, {"spec": group["spec"]})

    async def create_pods(self) -> None:
        """Create the pods, one alone first, so that an error common to all leaves none behind."""
        if not self._decision.create_pods:
            return
        first, *rest = self._decision.create_pods
        existed = [not await self._create_pod(first)]

        async def create_next(slot: Slot) -> None:
            existed.append(not await self._create_pod(slot))

        # The launcher goes next, so that few GPUs are held in vain if it is rejected.
        await run_concurrently(sorted(rest, key=lambda slot: slot is not None), create_next)
        if any(existed):
            await refresh_pods(self._api, self._cache, self._job)

    async def _create_pod(self, slot: Slot) -> bool:
        """Create a pod, and return False if it already existed."""
        # The dry run has validated the fields, which costs the API server a third more.
        if created := await create(self._api, self._pods.manifest(slot), fieldValidation="Ignore"):
            self._cache.put_pod(created)
        return created is not None


async def create(api: Api, manifest: Body, **query: str) -> Body | None:
    """Create an object, or return None if it exists. A rejection is a CreateError."""
    try:
        return await api.create(manifest, **query)
    except ClusterError as error:
        if error.code in (0, 409, 429):  # transient, and nothing that the user could fix
            raise
        raise _create_error(manifest, error) from error


@contextlib.contextmanager
def malformed_as_error() -> Iterator[None]:
    """Turn an error in building a job's objects into a CreateError."""
    try:
        yield
    except UnknownPreset as error:
        raise CreateError(CREATE_REFUSED, str(error)) from error
    except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        problem = f"A pod template, volume or resource is malformed: {error!r}"
        raise CreateError(failures.INVALID_SPEC, problem) from error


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


def _create_error(manifest: Body, error: ClusterError) -> CreateError:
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
