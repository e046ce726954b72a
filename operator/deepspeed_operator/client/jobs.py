"""Submit, watch and manage jobs. The `edit` role has all the permissions that this needs."""

import contextlib
import logging
import os
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from deepspeed_operator.api import manifest, yaml_io
from deepspeed_operator.api.resource import KIND
from deepspeed_operator.api.status import DEACTIVATED, Phase, Status
from deepspeed_operator.client import code as code_archive
from deepspeed_operator.client.connection import Connection, with_retries
from deepspeed_operator.client.download import default_target, download
from deepspeed_operator.client.job import Job
from deepspeed_operator.client.logs import Logs
from deepspeed_operator.client.pods import find_worker, run_command, running_workers
from deepspeed_operator.client.run_files import OnNote
from deepspeed_operator.client.stacks import StackGroup, collect_stacks
from deepspeed_operator.errors import BadInput, DsjobError
from deepspeed_operator.kube import Body, ClusterError, NotFound, delete_options

Source = str | os.PathLike[str] | Mapping[str, Any] | yaml_io.Document

_POLL_SECONDS = 1
_warn = logging.getLogger("dsjob").warning


class JobFailed(DsjobError):
    """The job finished without reaching the awaited phase."""

    def __init__(self, job: Job) -> None:
        status = job.status
        super().__init__(
            f"{job.name} {str(status.phase).lower()}: {status.reason}: {status.message}"
        )
        self.job = job


class WaitTimedOut(DsjobError, TimeoutError):
    """The timeout expired before the job reached the awaited state."""


def prepare(
    job: Source, changes: manifest.Changes, code: str | os.PathLike[str] | None
) -> tuple[Body, bytes | None]:
    """Return the manifest and the code archive that `submit` would send. No cluster is needed."""
    if isinstance(job, Mapping):
        job = yaml_io.Document(dict(job), "the job")
    elif not isinstance(job, yaml_io.Document):
        job = manifest.single_job(yaml_io.read(Path(job)), Path(job))
    body = manifest.validate(job, changes)
    # The fields that `kubectl get -o yaml` adds would make the create request fail.
    kept = ("name", "namespace", "labels", "annotations", "ownerReferences", "finalizers")
    body["metadata"] = {key: value for key, value in body["metadata"].items() if key in kept}
    body.pop("status", None)
    if code is None:
        return body, None
    body["spec"]["code"] = {"secretName": code_archive.secret_name(body["metadata"]["name"])}
    return body, code_archive.pack(Path(code))


class Client:
    """Manages the DeepSpeedJobs in one namespace."""

    def __init__(
        self,
        namespace: str | None = None,
        context: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
    ) -> None:
        """Connect to a cluster. Each argument defaults to what kubectl would use, even in a pod."""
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
        """Create a job from a file or a mapping.

        `changes` maps field paths to values, such as {"train.optimizer.lr": 0.01}. `code` is a
        folder to upload as the job's working directory.
        """
        renamed = {} if name is None else {"metadata.name": name}
        body, archive = prepare(job, {**(changes or {}), **renamed}, code)
        namespace = body["metadata"].setdefault("namespace", self.namespace)
        if namespace != self.namespace:
            raise BadInput(f"The job's namespace is {namespace}, but {self.namespace} is in use")
        query = {"fieldValidation": "Strict", **_dry_run_query(dry_run)}
        try:
            created = Job(self.connection.call("POST", self.connection.path(KIND), body, **query))
        except ClusterError as error:
            if error.code != 409:
                raise
            raise ClusterError(409, f"{error}. Delete it, or give this one another name.") from None
        # Created after the job, so that it has an owner from the start. The pods wait for it.
        if archive is not None:
            secret = code_archive.secret(created, archive)
            try:
                self.connection.call("POST", self.connection.path("Secret"), secret, **query)
            except BaseException:
                if not dry_run:
                    self.delete(created.name, wait=False)
                raise
        return created

    def get(self, name: str) -> Job:
        try:
            return Job(self.connection.call("GET", self.connection.path(KIND, name)))
        except NotFound:
            raise self._not_found(name) from None

    def status(self, name: str) -> Status:
        return self.get(name).status

    def jobs(self, selector: str = "", all_namespaces: bool = False) -> list[Job]:
        """List the jobs that match a label selector."""
        found = self.connection.items(KIND, all_namespaces, labelSelector=selector)
        return [Job(body) for body in found]

    def watch(self, name: str, timeout: float | None = None) -> Iterator[Job]:
        """Yield the job every second until it finishes."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        first = job = self.get(name)
        yield job
        while not job.status.finished:
            if (left := deadline - time.monotonic()) <= 0:
                phase = job.status.phase or "waiting for an operator"
                raise WaitTimedOut(f"Timed out: {name} is still {phase}")
            time.sleep(min(_POLL_SECONDS, left))
            job = with_retries(lambda: self.get(name), deadline)
            if job.uid != first.uid:
                raise NotFound(404, f"{name} was deleted, and another job has its name")
            yield job

    def wait(
        self,
        name: str,
        until: Phase | Literal["Finished"] = "Succeeded",
        timeout: float | None = None,
    ) -> Job:
        """Wait for a phase, or raise JobFailed if the job finishes in another.

        A job that has succeeded also satisfies `until="Running"`.
        """
        accepted = {"Finished": ("Succeeded", "Failed"), "Running": ("Succeeded",)}.get(until, ())
        for job in self.watch(name, timeout):
            if job.is_current and job.status.phase in (until, *accepted):
                return job
        raise JobFailed(job)

    def logs(
        self,
        name: str,
        *,
        follow: bool = False,
        ranks: Sequence[int] = (),
        tail: int | None = None,
        on_note: OnNote = _warn,
    ) -> Iterator[str]:
        """Yield the launcher's log, which includes rank 0's output, or the logs of `ranks`.

        With `follow`, continue across restarts until the job finishes. `on_note` is told of each
        part that is missing.
        """
        logs = Logs(self.connection, self.get(name), ranks, on_note)
        return logs.lines(tail, self.watch(name) if follow else None)

    def download(
        self,
        name: str,
        target: str | os.PathLike[str] | None = None,
        *,
        path: str = "model",
        on_note: OnNote = _warn,
    ) -> Path:
        """Copy `path` of the run directory to `target`, by default NAME-model, and return that."""
        target = Path(target or default_target(name, path))
        download(self.connection, self.get(name), path, target, on_note)
        return target

    def exec(
        self,
        name: str,
        command: Sequence[str],
        *,
        worker: int | None = None,
        rank: int | None = None,
    ) -> subprocess.CompletedProcess[str]:
        """Run a command in a worker, by default that of rank 0. Return its output and exit code."""
        if isinstance(command, str) or not command:
            raise BadInput("Give the command as a list, such as ['nvidia-smi', '-L']")
        pod = find_worker(self.connection, self.get(name), worker, rank)
        return run_command(self.connection, pod.name, command)

    def stacks(self, name: str) -> list[StackGroup]:
        """Return every rank's current stack, with equal ones grouped, the smallest group first."""
        return collect_stacks(self.connection, self.get(name))

    def release(self, name: str) -> list[str]:
        """Delete the workers that a failed job has kept, and return the names of their pods."""
        job = self.get(name)
        if not job.status.finished:
            raise DsjobError(f"{name} has not finished. `dsjob suspend {name}` frees its GPUs.")
        pods = [pod.name for pod in running_workers(self.connection, job).values()]
        for pod in pods:
            with contextlib.suppress(NotFound):
                self.connection.call("DELETE", self.connection.path("Pod", pod))
        return pods

    def suspend(self, name: str, dry_run: bool = False) -> Job:
        """Have the job save a checkpoint, stop and release its pods."""
        return self._patch(name, {"runPolicy": {"suspend": True}}, dry_run)

    def resume(self, name: str, dry_run: bool = False) -> Job:
        """Continue a job that was suspended, or that Kueue deactivated."""
        if self.get(name).status.reason == DEACTIVATED:  # only a change of its spec resumes it
            self.suspend(name, dry_run)
        return self._patch(name, {"runPolicy": {"suspend": False}}, dry_run)

    def scale(self, name: str, workers: int, dry_run: bool = False) -> Job:
        return self._patch(name, {"workers": workers}, dry_run)

    def delete(self, name: str, wait: bool = True, dry_run: bool = False) -> Job:
        """Delete a job with its pods and code. Its files on storage are kept.

        With `wait`, block until its pods are gone, so that a new job can reuse the run directory.
        """
        job = self.get(name)
        # The server ignores the query of a DELETE request that has a body.
        body = delete_options(uid=job.uid) | {"dryRun": ["All"] if dry_run else []}
        self.connection.call("DELETE", self.connection.path(KIND, name), body)
        if wait and not dry_run:
            self.wait_until_gone(job)
        return job

    def wait_until_gone(self, job: Job) -> None:
        """Wait until the pods of a deleted job are gone."""
        grace_seconds = job.spec.get("runPolicy", {}).get("gracePeriodSeconds", 30)
        deadline = time.monotonic() + grace_seconds + 60  # the pods of a lost node never go away
        while self.connection.items("Pod", labelSelector=job.selector):
            if time.monotonic() > deadline:
                raise WaitTimedOut(f"{job.name} is deleted, but some of its pods still exist")
            time.sleep(_POLL_SECONDS)

    def _patch(self, name: str, spec: Body, dry_run: bool) -> Job:
        path = self.connection.path(KIND, name)
        try:
            return Job(
                self.connection.call("PATCH", path, {"spec": spec}, **_dry_run_query(dry_run))
            )
        except NotFound:
            raise self._not_found(name) from None

    def _not_found(self, name: str) -> NotFound:
        return NotFound(404, f"There is no job {name} in the namespace {self.namespace}")


def _dry_run_query(dry_run: bool) -> dict[str, str]:
    return {"dryRun": "All"} if dry_run else {}
