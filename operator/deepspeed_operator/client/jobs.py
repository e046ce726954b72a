"""What can be done with jobs. It takes no more rights than the `edit` role has."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from deepspeed_operator.api import manifest, reading
from deepspeed_operator.api.resource import PLURAL
from deepspeed_operator.api.status import Phase, Status
from deepspeed_operator.client import code as shipping
from deepspeed_operator.client.connection import Body, ClusterError, Connection, NotFound, patiently
from deepspeed_operator.client.job import Job
from deepspeed_operator.client.logs import Logs
from deepspeed_operator.errors import BadInput, DsjobError

Source = str | os.PathLike[str] | Mapping[str, Any] | reading.Document

_POLL_SECONDS = 1


class JobFailed(DsjobError):
    """The job ended, and not in the phase that was waited for."""

    def __init__(self, job: Job) -> None:
        status = job.status
        super().__init__(
            f"{job.name} {str(status.phase).lower()}: {status.reason}: {status.message}"
        )
        self.job = job


class WaitTimedOut(DsjobError, TimeoutError):
    pass


def prepare(
    job: Source, changes: manifest.Changes, code: str | os.PathLike[str] | None
) -> tuple[Body, bytes | None]:
    """What `submit` would send: the job, and the archive of its code. It needs no cluster."""
    if isinstance(job, Mapping):
        job = reading.Document(dict(job), "the job")
    elif not isinstance(job, reading.Document):
        job = manifest.only_job(reading.read(Path(job)), Path(job))
    body = manifest.checked(job, changes)
    # What `kubectl get -o yaml` adds would keep a copy from being made.
    kept = ("name", "namespace", "labels", "annotations", "ownerReferences", "finalizers")
    body["metadata"] = {key: value for key, value in body["metadata"].items() if key in kept}
    body.pop("status", None)
    if code is None:
        return body, None
    body["spec"]["code"] = {"secretName": shipping.secret_name(body["metadata"]["name"])}
    return body, shipping.pack(Path(code))


class Client:
    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
    ) -> None:
        """Each is by default what kubectl would use, also inside a pod."""
        self.connection = Connection(namespace, context, str(kubeconfig or ""))

    @property
    def namespace(self) -> str:
        return self.connection.namespace

    def submit(
        self,
        job: Source,
        *,
        name: str | None = None,
        changes: manifest.Changes | None = None,
        code: str | os.PathLike[str] | None = None,
        dry_run: bool = False,
    ) -> Job:
        """Create the job of a file or a mapping. `changes` are values by their paths, such as
        {"train.optimizer.lr": 0.01}, and `code` is a folder to be its working directory."""
        renamed = {} if name is None else {"metadata.name": name}
        body, archive = prepare(job, {**(changes or {}), **renamed}, code)
        if (own := body["metadata"].setdefault("namespace", self.namespace)) != self.namespace:
            raise BadInput(f"The job's namespace is {own}, but {self.namespace} is in use")
        query = {"fieldValidation": "Strict", **_dry(dry_run)}
        try:
            made = Job(self.connection.call("POST", self.connection.path(PLURAL), body, **query))
        except ClusterError as error:
            if error.code != 409:
                raise
            raise ClusterError(409, f"{error}. Delete it, or give this one another name.") from None
        # After the job, so that it is owned from the start. The pods wait for it.
        if archive is not None:
            secret = shipping.secret(made, archive)
            try:
                self.connection.call("POST", self.connection.path("secrets"), secret, **query)
            except BaseException:
                if not dry_run:
                    self.delete(made.name, wait=False)
                raise
        return made

    def get(self, name: str) -> Job:
        try:
            return Job(self.connection.call("GET", self.connection.path(PLURAL, name)))
        except NotFound:
            raise self._no_job(name) from None

    def status(self, name: str) -> Status:
        return self.get(name).status

    def jobs(self, selector: str = "", all_namespaces: bool = False) -> list[Job]:
        found = self.connection.items(PLURAL, all_namespaces, labelSelector=selector)
        return [Job(body) for body in found]

    def watch(self, name: str, timeout: float | None = None) -> Iterator[Job]:
        """The job each second, until it has finished."""
        until = time.monotonic() + (float("inf") if timeout is None else timeout)
        yield (job := (first := self.get(name)))
        while not job.status.finished:
            if (left := until - time.monotonic()) <= 0:
                phase = job.status.phase or "unseen by an operator"
                raise WaitTimedOut(f"The time ran out, and {name} is still {phase}")
            time.sleep(min(_POLL_SECONDS, left))
            if (job := patiently(lambda: self.get(name), until)).uid != first.uid:
                raise NotFound(404, f"{name} was deleted, and another job has its name")
            yield job

    def wait(
        self,
        name: str,
        until: Phase | Literal["Finished"] = "Succeeded",
        timeout: float | None = None,
    ) -> Job:
        """Raises JobFailed if it ends otherwise. One that succeeded has been Running."""
        also = {"Finished": ("Succeeded", "Failed"), "Running": ("Succeeded",)}.get(until, ())
        for job in self.watch(name, timeout):
            if job.is_current and job.status.phase in (until, *also):
                return job
        raise JobFailed(job)

    def logs(
        self, name: str, *, follow: bool = False, ranks: Sequence[int] = (), tail: int | None = None
    ) -> Iterator[str]:
        """The job's own story with rank 0's output, or else that of these ranks. Following goes on
        through restarts, until the job has finished."""
        logs = Logs(self.connection, self.get(name), ranks)
        return logs.lines(tail, self.watch(name) if follow else None)

    def suspend(self, name: str, dry_run: bool = False) -> Job:
        return self._patch(name, {"runPolicy": {"suspend": True}}, dry_run)

    def resume(self, name: str, dry_run: bool = False) -> Job:
        return self._patch(name, {"runPolicy": {"suspend": False}}, dry_run)

    def scale(self, name: str, workers: int, dry_run: bool = False) -> Job:
        return self._patch(name, {"workers": workers}, dry_run)

    def delete(self, name: str, wait: bool = True, dry_run: bool = False) -> Job:
        """With its pods and its code, and nothing on its storage. `wait` lasts until no pod is
        left, so that a new job may take over its run's folder."""
        job = self.get(name)
        options = {"propagationPolicy": "Background", "preconditions": {"uid": job.uid}}
        # Given a body, the server ignores the query.
        body = {**options, "dryRun": ["All"] * dry_run}
        self.connection.call("DELETE", self.connection.path(PLURAL, name), body)
        if wait and not dry_run:
            self.wait_until_gone(job)
        return job

    def wait_until_gone(self, job: Job) -> None:
        # A lost node's pods never go.
        until = time.monotonic() + job.spec.get("runPolicy", {}).get("gracePeriodSeconds", 30) + 60
        while self.connection.items("pods", labelSelector=job.selector):
            if time.monotonic() > until:
                raise WaitTimedOut(f"{job.name} is deleted, but some of its pods have not yet gone")
            time.sleep(_POLL_SECONDS)

    def _patch(self, name: str, spec: Body, dry_run: bool) -> Job:
        where = self.connection.path(PLURAL, name)
        try:
            return Job(self.connection.call("PATCH", where, {"spec": spec}, **_dry(dry_run)))
        except NotFound:
            raise self._no_job(name) from None

    def _no_job(self, name: str) -> NotFound:
        return NotFound(404, f"There is no job {name} in the namespace {self.namespace}")


def _dry(dry_run: bool) -> dict[str, str]:
    return {"dryRun": "All"} if dry_run else {}
