"""Read and follow a job's logs across its current and future pods."""

import collections
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Iterator, Sequence

import urllib3

from deepspeed_operator.api.pod import MAIN_CONTAINER
from deepspeed_operator.client.connection import Connection, with_retries
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.errors import BadInput
from deepspeed_operator.kube import Body, ClusterError

_DRAIN_SECONDS = 10  # a lost node's log never ends
_STREAM_ERRORS = (ClusterError, urllib3.exceptions.HTTPError, OSError)


class Logs:
    """The launcher's log, or the logs of the given ranks."""

    def __init__(self, connection: Connection, job: Job, ranks: Sequence[int]) -> None:
        count = job.spec.get("workers", 1) * job.ranks_on_a_worker
        if absent := [rank for rank in ranks if not 0 <= rank < count]:
            raise BadInput(f"{job.name} has no rank {absent[0]}: its last is {count - 1}")
        self._connection, self._job, self._ranks = connection, job, ranks
        self._last_timestamp: dict[str, str] = {}  # by pod UID
        self._readers: dict[str, threading.Thread] = {}
        self._completed: set[str] = set()  # UIDs of terminated pods that were read to the end
        self._lines: queue.Queue[str] = queue.Queue(10_000)
        self._closed = False

    def lines(self, tail: int | None, watch: Iterator[Job] | None) -> Iterator[str]:
        """Yield the existing lines, or the last `tail`, then new ones until `watch` ends."""
        existing = (self._read(pod, follow=False) for pod in self._pods())
        lines = itertools.chain.from_iterable(existing)
        try:
            yield from lines if tail is None else collections.deque(lines, tail)
        except _STREAM_ERRORS as error:
            if not watch:
                raise ClusterError(0, f"Can't read the log of {self._job.name}: {error}") from error
        try:
            yield from self._follow(watch) if watch else ()
        finally:
            self._closed = True

    def _follow(self, watch: Iterator[Job]) -> Iterator[str]:
        for self._job in watch:
            for pod in with_retries(self._pods):
                uid = pod["metadata"]["uid"]
                reader = self._readers.get(uid)
                if uid not in self._completed and not (reader and reader.is_alive()):
                    self._readers[uid] = threading.Thread(
                        target=self._stream_to_queue, args=[pod], daemon=True
                    )
                    self._readers[uid].start()
            yield from self._drain_queue()
        last_line_time = time.monotonic()
        while any(reader.is_alive() for reader in self._readers.values()):
            if time.monotonic() > last_line_time + _DRAIN_SECONDS:
                break
            time.sleep(0.05)
            for line in self._drain_queue():
                yield line
                last_line_time = time.monotonic()
        yield from self._drain_queue()

    def _drain_queue(self) -> Iterator[str]:
        return (self._lines.get() for _ in range(self._lines.qsize()))

    def _stream_to_queue(self, pod: Body) -> None:
        """Queue a pod's new lines. If the stream breaks, the next poll resumes it."""
        with contextlib.suppress(*_STREAM_ERRORS):
            for line in self._read(pod, follow=True):
                if self._closed:
                    return
                self._lines.put(line)
            if "terminated" in _container_state(pod):
                self._completed.add(pod["metadata"]["uid"])

    def _read(self, pod: Body, follow: bool) -> Iterator[str]:
        metadata = pod["metadata"]
        since = self._last_timestamp.get(metadata["uid"], "")
        query = {"container": MAIN_CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if since:  # sinceTime has a resolution of one second, so some lines are repeated
            query["sinceTime"] = (
                f"{since[:19]}Z" if since.endswith("Z") else since[:19] + since[-6:]
            )
        path = f"{self._connection.path('Pod', metadata['name'])}/log"
        prefixes = self._prefixes(metadata["labels"].get(names.WORKER_LABEL))
        with self._connection.stream("GET", path, body=None, **query) as response:
            for raw in response:
                timestamp, _, line = raw.decode(errors="replace").removesuffix("\n").partition(" ")
                # Otherwise it is a repeat, or an error from the kubelet.
                if timestamp[:1].isdigit() and timestamp > since:
                    self._last_timestamp[metadata["uid"]] = timestamp
                    if line.startswith(prefixes):
                        yield line

    def _prefixes(self, worker: str | None) -> tuple[str, ...]:
        if worker is None:
            return ("",)
        return (f"[worker {worker}] ", *(f"[rank {rank}] " for rank in self._ranks))

    def _pods(self) -> list[Body]:
        """Return the pods that have a log, oldest first."""
        role = f"{names.ROLE_LABEL}=launcher"
        if self._ranks:
            # Recomputed each time, since an elastic job's ranks move between its workers.
            members, per_worker = self._job.members, self._job.ranks_on_a_worker
            workers = [
                members[r // per_worker] for r in self._ranks if r // per_worker < len(members)
            ]
            role = f"{names.WORKER_LABEL} in ({','.join(map(str, workers)) or 'none'})"
        pods = self._connection.items("Pod", labelSelector=f"{self._job.selector},{role}")
        started = [pod for pod in pods if _container_state(pod).keys() & {"running", "terminated"}]
        return sorted(started, key=lambda p: int(p["metadata"]["labels"][names.GENERATION_LABEL]))


def _container_state(pod: Body) -> Body:
    containers = pod["status"].get("containerStatuses", ())
    return next((c["state"] for c in containers if c["name"] == MAIN_CONTAINER), {})
