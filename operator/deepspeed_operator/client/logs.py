"""Read and follow a job's logs: those stored in its run directory, and those of its pods."""

import collections
import contextlib
import glob
import heapq
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

from deepspeed_operator.client.connection import Connection, with_retries
from deepspeed_operator.client.history import BEGINNING, history, note_missing_attempts, title
from deepspeed_operator.client.job import Job
from deepspeed_operator.client.pod_log import STREAM_ERRORS, PodLog
from deepspeed_operator.client.run_files import OnNote, RunFiles
from deepspeed_operator.client.stored_logs import Line, Note, Stream, read_streams
from deepspeed_operator.controller import names
from deepspeed_operator.controller.observed import Slot
from deepspeed_operator.controller.pod import parse_pod
from deepspeed_operator.errors import BadInput, DsjobError
from dsjob_runtime.wire import segments
from dsjob_runtime.wire.urls import is_url

_DRAIN_SECONDS = 10  # a lost node's log never ends
_PARALLEL_PODS = 8


class Logs:
    """The launcher's log, or the logs of the given ranks. `on_note` is told what is missing."""

    def __init__(
        self, connection: Connection, job: Job, ranks: Sequence[int], on_note: OnNote
    ) -> None:
        self._connection, self._job, self._ranks, self._on_note = connection, job, ranks, on_note
        self._was_running = not job.status.finished
        self._pods: dict[str, PodLog] = {}  # by UID
        self._stored_ends: list[tuple[Slot, Stream, list[Line]]] = []
        self._readers: dict[PodLog, threading.Thread] = {}
        self._completed: set[PodLog] = set()  # terminated, and read to the end
        self._lines: queue.Queue[Line] = queue.Queue(10_000)
        self._reached_end: set[PodLog] = set()  # followed until the kubelet ended the log
        self._printed_until: dict[Slot, datetime] = {}
        self._closed = False
        if job.status.run.generation == 1 or min(ranks, default=0) < 0:  # else it may have shrunk
            self._check_ranks(known_workers=[])

    def lines(self, tail: int | None, watch: Iterator[Job] | None) -> Iterator[str]:
        """Yield the existing lines, or the last `tail`, then new ones until `watch` ends."""
        try:
            yield from texts(last(self._existing(tail), tail), self._on_note)
            if watch:
                yield from texts(self._follow(watch), self._on_note)
                yield from texts(self._missed_ending(), self._on_note)
        finally:
            self._closed = True

    def _existing(self, tail: int | None) -> Iterator[Line]:
        pods = self._find_pods()
        _load(pods)
        by_slot = {slot: [p for p in pods if p.pod.worker == slot] for slot in self._slots()}
        with tempfile.TemporaryDirectory(prefix="dsjob-logs-") as folder:
            streams: dict[Slot, list[Stream]] = {}
            lacking = [s for s, its in by_slot.items() if not self._suffice(s, its, tail)]
            if lacking and self._job.status.run.images:
                streams = self._fetch_stored(lacking, Path(folder))
                # Again, since the logs must reach as far as the stored lines to be joined.
                _load([pod for pod in pods if streams.get(pod.pod.worker) and not pod.error])
            self._check_ranks([slot for slot, found in streams.items() if found])
            self._stored_ends = [
                (slot, stream, [line for _, line in stream.ending()])
                for slot, found in streams.items()
                for stream in found[-1:]
            ]
            for pod in pods:
                self._skip_stored(pod)
            histories = [
                self._history(slot, streams.get(slot, []), its, may_lack=slot in lacking)
                for slot, its in by_slot.items()
            ]
            yield from heapq.merge(*histories, key=lambda line: line.time)

    def _suffice(self, slot: Slot, pods: list[PodLog], tail: int | None) -> bool:
        """Return whether the pods have all that is wanted, so that the storage is not needed."""
        status = self._job.status
        newest = pods[-1] if pods else None
        is_current = newest and (slot is not None or newest.pod.generation >= status.run.generation)
        recent = filter(self._selector(slot), newest.lines) if newest and is_current else ()
        if tail is not None and sum(1 for _ in recent) >= tail:
            return True
        if any(pod.error or pod.rotated for pod in pods):
            return False
        has_not_run = not (status.run.attempts or status.finished or status.phase == "Suspended")
        return has_not_run or bool(newest and is_current and newest.pod.generation == 1)

    def _fetch_stored(self, slots: list[Slot], folder: Path) -> dict[Slot, list[Stream]]:
        job = self._job
        reason = None
        output = job.spec.get("output", "")
        if not (job.spec.get("storage") or output.startswith("/") or is_url(output)):
            reason = f"{job.name} has no spec.storage."
        elif job.status.run.reader is None:
            reason = "It was started by an older dsjob, which stored none."
        elif job.spec.get("runPolicy", {}).get("maxLogMegabytes") == 0:
            reason = "Its spec.runPolicy.maxLogMegabytes is 0."
        silent_nodes = {str(log.pod.node) for log in self._pods.values() if log.error}
        run = RunFiles(self._connection, job, self._on_note, silent_nodes)
        locations = segments.locations(run.output)[-1 if run.is_url else 0 :]
        roots = [path.relative_to(run.output.parent) for path in locations]
        paths = {
            slot: [root / job.uid / segments.source_name(slot) for root in roots] for slot in slots
        }
        patterns = [glob.escape(str(path)) for its in paths.values() for path in its]
        try:
            if not reason:
                run.fetch(run.output.parent, patterns, folder, live=True)
                return {slot: read_streams(folder / p for p in its) for slot, its in paths.items()}
        except DsjobError as error:
            reason = str(error)
        self._on_note(f"Only the logs that the job's pods still have are shown. {reason}")
        return {}

    def _history(
        self, slot: Slot, streams: list[Stream], pods: list[PodLog], may_lack: bool
    ) -> Iterator[Line]:
        lines, run = history(slot, streams, pods), self._job.status.run
        generations = [*(s.generation for s in streams), *(pod.pod.generation for pod in pods)]
        if may_lack and slot is None:
            lines = note_missing_attempts(lines, run.attempts)
        elif may_lack and run.attempts and 1 not in generations:
            # An elastic job may have started without this worker.
            from_start = range(0 if streams and self._is_elastic else run.first_workers or 0)
            if slot in from_start:
                yield Note(BEGINNING, f"Earlier pods are gone, with any part of {title(slot)}.")
        for line in filter(self._selector(slot), lines):
            self._printed_until[slot] = line.time
            yield line

    def _follow(self, watch: Iterator[Job]) -> Iterator[Line]:
        for self._job in watch:
            for pod in with_retries(self._find_pods):
                reader = self._readers.get(pod)
                busy = pod in self._completed or (reader and reader.is_alive())
                if not (busy or pod.pod.node_unreachable):
                    self._readers[pod] = threading.Thread(
                        target=self._stream_to_queue, args=[pod], daemon=True
                    )
                    self._readers[pod].start()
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

    def _missed_ending(self) -> Iterator[Line]:
        """Yield the stored lines of last pods that went before they were followed to their end."""
        run = self._job.status.run
        pods = sorted(self._pods.values(), key=lambda log: log.pod.generation)
        newest = {log.pod.worker: log for log in pods}
        slots = [
            slot
            for slot in self._slots()
            if (log := newest.get(slot)) not in self._reached_end
            or (log and slot is None and log.pod.generation < run.generation)
        ]
        if not (slots and run.attempts and self._was_running):
            return
        with tempfile.TemporaryDirectory(prefix="dsjob-logs-") as folder:
            for slot, streams in self._fetch_stored(slots, Path(folder)).items():
                since = self._printed_until.get(slot, BEGINNING)
                lines = filter(self._selector(slot), history(slot, streams, []))
                yield from (line for line in lines if line.time > since)

    def _drain_queue(self) -> Iterator[Line]:
        return (self._lines.get() for _ in range(self._lines.qsize()))

    def _stream_to_queue(self, pod: PodLog) -> None:
        """Queue a pod's new lines. If the stream breaks, the next poll resumes it."""
        has_ended = pod.pod.exit
        with contextlib.suppress(*STREAM_ERRORS):
            for line in filter(self._selector(pod.pod.worker), pod.follow()):
                if self._closed:
                    return
                self._lines.put(line)
                self._printed_until[pod.pod.worker] = line.time
            self._reached_end.add(pod)
            if has_ended:
                self._completed.add(pod)

    def _find_pods(self) -> list[PodLog]:
        """Return the pods that have a log, oldest first."""
        role = f"{names.ROLE_LABEL}=launcher"
        if self._ranks:
            role = f"{names.WORKER_LABEL} in ({','.join(map(str, self._slots())) or 'none'})"
        found = []
        for body in self._connection.items("Pod", labelSelector=f"{self._job.selector},{role}"):
            if (pod := parse_pod(body)) and (pod.running or pod.exit):
                if pod.uid not in self._pods:
                    self._pods[pod.uid] = PodLog(self._connection, self._job, pod, body)
                    self._skip_stored(self._pods[pod.uid])
                self._pods[pod.uid].pod = pod
                found.append(self._pods[pod.uid])
        return sorted(found, key=lambda log: log.pod.generation)

    def _skip_stored(self, pod: PodLog) -> None:
        """Keep a pod whose log was not read from repeating its stored lines when it is followed."""
        for slot, stream, ending in self._stored_ends:
            if slot == pod.pod.worker and pod.wrote(stream) and not pod.lines:
                pod.continue_after(ending)

    @property
    def _is_elastic(self) -> bool:
        return "minWorkers" in self._job.spec

    def _slots(self) -> list[Slot]:
        """Return the launcher, or the workers that may have run the ranks."""
        if not self._ranks:
            return [None]
        positions = sorted({rank // self._job.ranks_on_a_worker for rank in self._ranks})
        if not self._is_elastic:
            return [*positions]
        # A rank moves to a later worker when earlier ones are left out.
        spec, members = self._job.spec, self._job.members
        if spec.get("launch") == "perWorker":  # its lines name only the worker
            return [members[p] if p < len(members) else p for p in positions]
        spare = spec.get("workers", 1) - spec["minWorkers"]
        return [*sorted({p + skipped for p in positions for skipped in range(spare + 1)})]

    def _selector(self, slot: Slot) -> Callable[[Line], bool]:
        return line_selector(slot, self._ranks)

    def _check_ranks(self, known_workers: list[Slot]) -> None:
        per_worker = self._job.ranks_on_a_worker
        count = self._job.spec.get("workers", 1) * per_worker
        for rank in self._ranks:
            if not (0 <= rank < count or rank // per_worker in known_workers):
                raise BadInput(f"{self._job.name} has no rank {rank}: its last is {count - 1}")


def line_selector(slot: Slot, ranks: Sequence[int]) -> Callable[[Line], bool]:
    """Return a test that passes notes, and the lines of `ranks` in a worker's log."""
    own = ("",) if slot is None else (f"[worker {slot}] ", *(f"[rank {rank}] " for rank in ranks))
    return lambda line: isinstance(line, Note) or line.text.startswith(own)


def last(lines: Iterable[Line], count: int | None) -> Iterator[Line]:
    """Yield the last `count` lines, with the notes among and after them. None yields all."""
    if count is None:
        yield from lines
        return
    kept: collections.deque[Line] = collections.deque()
    size = 0
    for line in lines:
        kept.append(line)
        size += not isinstance(line, Note)
        while size > count:
            size -= not isinstance(kept.popleft(), Note)
    yield from kept


def texts(lines: Iterable[Line], on_note: OnNote) -> Iterator[str]:
    for line in lines:
        if isinstance(line, Note):
            on_note(line.text)
        else:
            yield line.text


def _load(pods: list[PodLog]) -> None:
    with ThreadPoolExecutor(_PARALLEL_PODS) as pool:
        list(pool.map(PodLog.load, pods))
