"""A job's log, from whichever pods hold it now and come to hold it."""

import collections
import contextlib
import itertools
import queue
import threading
import time
from collections.abc import Iterator, Sequence

import urllib3

from deepspeed_operator.api.pod import MAIN_CONTAINER
from deepspeed_operator.client.connection import Body, ClusterError, Connection, patiently
from deepspeed_operator.client.job import Job
from deepspeed_operator.controller import names
from deepspeed_operator.errors import BadInput

_LAST_WORDS_SECONDS = 10  # a lost node's log never ends
_BROKEN = (ClusterError, urllib3.exceptions.HTTPError, OSError)


class Logs:
    def __init__(self, connection: Connection, job: Job, ranks: Sequence[int]) -> None:
        count = job.spec.get("workers", 1) * job.ranks_on_a_worker
        if absent := [rank for rank in ranks if not 0 <= rank < count]:
            raise BadInput(f"{job.name} has no rank {absent[0]}: its last is {count - 1}")
        self._connection, self._job, self._ranks = connection, job, ranks
        self._read_to: dict[str, str] = {}  # the time of each pod's last line, by its uid
        self._readers: dict[str, threading.Thread] = {}
        self._whole: set[str] = set()  # pods that have ended, and were read to their end
        self._lines: queue.Queue[str] = queue.Queue(10_000)
        self._closed = False

    def lines(self, tail: int | None, watch: Iterator[Job] | None) -> Iterator[str]:
        so_far = (self._read(pod, follow=False) for pod in self._pods())
        lines = itertools.chain.from_iterable(so_far)
        try:
            yield from lines if tail is None else collections.deque(lines, tail)
        except _BROKEN as error:
            if not watch:
                raise ClusterError(0, f"Can't read the log of {self._job.name}: {error}") from error
        try:
            yield from self._follow(watch) if watch else ()
        finally:
            self._closed = True

    def _follow(self, watch: Iterator[Job]) -> Iterator[str]:
        for self._job in watch:
            for pod in patiently(self._pods):
                reader = self._readers.get(uid := pod["metadata"]["uid"])
                if uid not in self._whole and not (reader and reader.is_alive()):
                    self._readers[uid] = threading.Thread(
                        target=self._pour, args=[pod], daemon=True
                    )
                    self._readers[uid].start()
            yield from self._waiting()
        heard = time.monotonic()
        while any(reader.is_alive() for reader in self._readers.values()):
            if time.monotonic() > heard + _LAST_WORDS_SECONDS:
                break
            time.sleep(0.05)
            for line in self._waiting():
                yield line
                heard = time.monotonic()
        yield from self._waiting()

    def _waiting(self) -> Iterator[str]:
        return (self._lines.get() for _ in range(self._lines.qsize()))

    def _pour(self, pod: Body) -> None:
        """If it is cut off, the next look at the pods starts it again where it was."""
        with contextlib.suppress(*_BROKEN):
            for line in self._read(pod, follow=True):
                if self._closed:
                    return
                self._lines.put(line)
            if "terminated" in _state(pod):
                self._whole.add(pod["metadata"]["uid"])

    def _read(self, pod: Body, follow: bool) -> Iterator[str]:
        metadata = pod["metadata"]
        since = self._read_to.get(metadata["uid"], "")
        query = {"container": MAIN_CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if since:  # it takes whole seconds, so some lines come again
            query["sinceTime"] = (
                f"{since[:19]}Z" if since.endswith("Z") else since[:19] + since[-6:]
            )
        where = f"{self._connection.path('pods', metadata['name'])}/log"
        wanted = self._prefixes(metadata["labels"].get(names.WORKER_LABEL))
        with self._connection.open("GET", where, None, **query) as response:
            for raw in response:
                stamp, _, line = raw.decode(errors="replace").removesuffix("\n").partition(" ")
                if stamp[:1].isdigit() and stamp > since:  # or it is the kubelet's own complaint
                    self._read_to[metadata["uid"]] = stamp
                    if line.startswith(wanted):
                        yield line

    def _prefixes(self, worker: str | None) -> tuple[str, ...]:
        if worker is None:
            return ("",)
        return (f"[worker {worker}] ", *(f"[rank {rank}] " for rank in self._ranks))

    def _pods(self) -> list[Body]:
        """Those that have a log, the oldest first."""
        role = f"{names.ROLE_LABEL}=launcher"
        if self._ranks:
            # Asked each time, since an elastic job's ranks move among its workers.
            members, each = self._job.members, self._job.ranks_on_a_worker
            workers = [members[r // each] for r in self._ranks if r // each < len(members)]
            role = f"{names.WORKER_LABEL} in ({','.join(map(str, workers)) or 'none'})"
        pods = self._connection.items("pods", labelSelector=f"{self._job.selector},{role}")
        started = [pod for pod in pods if _state(pod).keys() & {"running", "terminated"}]
        return sorted(started, key=lambda p: int(p["metadata"]["labels"][names.GENERATION_LABEL]))


def _state(pod: Body) -> Body:
    containers = pod["status"].get("containerStatuses", ())
    return next((c["state"] for c in containers if c["name"] == MAIN_CONTAINER), {})
