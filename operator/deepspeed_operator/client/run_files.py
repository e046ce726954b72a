"""Copy files of a job's run directory, through a worker or else a reader pod."""

import abc
import contextlib
import io
import json
import posixpath
import shutil
from collections.abc import Callable, Collection, Sequence
from importlib.resources import files
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from deepspeed_operator.client import reader_pod
from deepspeed_operator.client.connection import Connection
from deepspeed_operator.client.job import Job
from deepspeed_operator.client.pods import Exec, running_workers
from deepspeed_operator.errors import DsjobError
from deepspeed_operator.job_files import STORAGE_DIR
from deepspeed_operator.kube import ClusterError
from dsjob_runtime.wire.urls import is_url

OnNote = Callable[[str], None]

_SILENCE_SECONDS = 60
_MAX_FAILED_NODES = 2
_CHUNK_BYTES = 1 << 20
_MAX_HEADER_BYTES = 1 << 16


class RunSource(abc.ABC):
    """A run directory that files can be copied from. `location` is its path or URL.

    For a URL, `output` and each `root` are paths that begin with the bucket.
    """

    def __init__(self, location: str) -> None:
        self.is_url = is_url(location)
        scheme, _, path = location.partition("://") if self.is_url else ("", "", location)
        self._prefix = scheme and f"{scheme}:/"
        self.output = PurePosixPath("/", posixpath.normpath(path))
        self.location = f"{self._prefix}{self.output}"

    @abc.abstractmethod
    def fetch(
        self, root: PurePosixPath, patterns: Sequence[str], target: Path, *, live: bool
    ) -> None:
        """Copy what glob `patterns` match under `root` into the empty directory `target`.

        Unless the files are `live`, it is an error if they change meanwhile.
        """

    def _sender(self, root: PurePosixPath, patterns: Sequence[str], live: bool) -> list[str]:
        """Return the arguments with which Python sends the files."""
        program = files(__package__).joinpath("send_files.py").read_text()
        return ["-c", program, json.dumps([f"{self._prefix}{root}", patterns, live])]


class RunFiles(RunSource):
    """The files on a job's storage. A URL too is read in a pod, with the job's credentials."""

    def __init__(
        self, connection: Connection, job: Job, on_note: OnNote, avoided_nodes: Collection[str] = ()
    ) -> None:
        self._avoided_nodes = avoided_nodes
        self._connection, self._job, self._on_note = connection, job, on_note
        output = job.spec.get("output") or job.name
        super().__init__(output if is_url(output) else posixpath.join(STORAGE_DIR, output))

    def fetch(
        self, root: PurePosixPath, patterns: Sequence[str], target: Path, *, live: bool
    ) -> None:
        job = self._job
        if not (images := job.status.run.images):
            raise DsjobError(f"{job.name} has not started, so it has no files")
        # Only the job's image has fsspec, perhaps on its PYTHONPATH.
        image, flags = (images.job, []) if self.is_url else (images.runtime, ["-I"])
        command = ["python3", *flags, *self._sender(root, patterns, live)]
        try:
            self._copy_from_any_pod(image, command, target)
        except DsjobError as error:
            message = f"Can't read the files of {job.name}: {str(error).rstrip('.')}."
            if isinstance(error, ClusterError):
                needed = " This needs the role `edit`." if error.code == 403 else ""
                raise ClusterError(error.code, message + needed) from error
            raise DsjobError(message) from error
        except OSError as error:
            raise DsjobError(f"Can't write to {target}: {error.strerror}") from error

    def _copy_from_any_pod(self, reader_image: str, command: list[str], target: Path) -> None:
        job, connection = self._job, self._connection
        settings = reader_pod.find_settings(connection, job, self.location)
        workers = running_workers(connection, job)
        failed_nodes = list(self._avoided_nodes if settings else ())
        # With no shared volume, each worker has its own files, and rank 0's are the results.
        for pod in filter(None, map(workers.get, job.members if settings else job.members[:1])):
            if pod.node not in failed_nodes and len(failed_nodes) < _MAX_FAILED_NODES:
                try:
                    return self._copy(pod.name, command, target)
                except ClusterError as error:  # the worker has ended, or its node is lost
                    if error.code == 403 or not settings:
                        raise
                    failed_nodes.append(str(pod.node))
                    shutil.rmtree(target)
                    target.mkdir()
        if not settings:
            raise DsjobError("its output is not on a claim, and its first worker is not running")
        body = reader_pod.manifest(job, reader_image, settings, failed_nodes)
        with reader_pod.reader_pod(connection, body, self._on_note) as name:
            return self._copy(name, command, target)

    def _copy(self, pod: str, command: list[str], target: Path) -> None:
        with Exec(
            self._connection, pod, command, stdin=True, silence_seconds=_SILENCE_SECONDS
        ) as sender:
            stream = io.BufferedReader(sender, _CHUNK_BYTES)
            try:
                receive_files(stream, target)
            except EOFError:
                if sender.stderr:
                    raise DsjobError(sender.stderr.strip().splitlines()[-1]) from None
                raise ClusterError(0, f"the transfer from pod {pod} was cut off") from None
            with contextlib.suppress(ClusterError):
                sender.send(b"\n")


def receive_files(stream: BinaryIO, target: Path) -> None:
    """Unpack the output of send_files.py, or raise EOFError if it ends early.

    The sender runs in the job's image, so it is not trusted. The format has only plain files.
    """
    while True:
        line = stream.readline(_MAX_HEADER_BYTES)
        if not line.endswith(b"\n"):
            raise EOFError
        try:
            header = json.loads(line)
            if header.get("end"):
                return
            path, left = (target / header["name"]).resolve(), header["size"]
            if target.resolve() not in path.parents or type(left) is not int or left < 0:
                raise ValueError
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
            raise DsjobError(f"the pod sent an invalid entry: {line[:200]!r}") from None
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            while left:
                if not (data := stream.read(min(left, _CHUNK_BYTES))):
                    raise EOFError
                file.write(data)
                left -= len(data)
