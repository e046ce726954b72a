"""Store the logs of a worker and of the launcher, without ever waiting for the storage."""

import asyncio
import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable

from dsjob_runtime.agent.bucket import open_bucket
from dsjob_runtime.agent.log_folder import BucketLogFolder, LogFolder
from dsjob_runtime.host.container import capture_log
from dsjob_runtime.wire import segments
from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.protocol import Logged

_FLUSH_SECONDS = 5
_CLOSE_SECONDS = 3  # a pod has 5 s more than its ranks to exit
_SEGMENT_BYTES = 256 << 10
_QUEUE_BYTES = 16 << 20


class LogWriter:
    """Writes the segments of one folder in a thread, and keeps them within `limit` bytes.

    Each flush writes the newest segment as a new file and then removes its previous copy. While
    the storage is slow or failing, the newest lines wait in memory.
    """

    def __init__(
        self, folder: LogFolder | BucketLogFolder, limit: int, on_error: Callable[[OSError], None]
    ) -> None:
        self._folder, self._limit, self._on_error = folder, limit, on_error
        self._segment_bytes = min(_SEGMENT_BYTES, limit // 16)
        self._lock = threading.Lock()  # of the queue
        self._queue: collections.deque[tuple[Logged, bool]] = collections.deque()
        self._queued_bytes = 0
        self._newest: Logged | None = None
        self._due, self._closing = threading.Event(), threading.Event()
        self._succeeded = False
        # Only the thread uses these.
        self._header: segments.Header | None = None
        self._body = bytearray()
        self._unsaved = self._trimmed = False
        self._copies: list[str] = []  # the files of the newest segment
        # A daemon, so that storage that hangs can't keep the pod and its GPUs.
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def append(self, batch: Logged, complete: bool) -> None:
        self._newest = batch
        with self._lock:
            self._queue.append((batch, complete))
            self._queued_bytes += batch.size
            while self._queued_bytes > _QUEUE_BYTES:
                self._queued_bytes -= self._queue.popleft()[0].size
        if self._queued_bytes > self._segment_bytes:
            self._due.set()

    def mark_complete(self) -> None:
        """Record that no rank is running, and flush."""
        if last := self._newest:
            self.append(dataclasses.replace(last, first=last.end, lines=[]), complete=True)
            self._due.set()

    def close(self, succeeded: bool) -> None:
        """Make the thread flush once more and exit."""
        self._succeeded = succeeded
        self._closing.set()
        self._due.set()

    def _run(self) -> None:
        failures, closing = 0, False
        while not closing:
            self._due.wait(_FLUSH_SECONDS)
            self._due.clear()
            closing = self._closing.is_set()
            try:
                self._folder.move_in(even_if_empty=self._succeeded)
                self._flush()
                failures = 0
            except OSError as error:
                failures += 1
                if failures == 2:  # one may be a race with another worker
                    self._on_error(error)
                self._closing.wait(_FLUSH_SECONDS)

    def _flush(self) -> None:
        while self._queue:
            with self._lock:
                batch, complete = entry = self._queue.popleft()
                self._queued_bytes -= batch.size
            try:
                header = self._segment_for(batch)
            except OSError:
                with self._lock:
                    self._queue.appendleft(entry)
                    self._queued_bytes += batch.size
                raise
            stamp = segments.timestamp(batch.time)
            self._body += "".join(f"{stamp} {x}\n" for x in batch.lines).encode(errors="replace")
            header.lines, header.complete = batch.end - header.first, complete
            self._unsaved = True
        self._save()

    def _segment_for(self, batch: Logged) -> segments.Header:
        """Return the newest segment if `batch` continues it, or else save it and begin another."""
        header, started = self._header, segments.timestamp(batch.started)
        has_space = len(self._body) < self._segment_bytes
        if header and has_space and (header.started, header.end) == (started, batch.first):
            return header
        self._save()
        self._trim()
        self._header = segments.Header(batch.generation, started, batch.first)
        self._header.trimmed = self._trimmed
        self._body, self._copies = bytearray(), []
        return self._header

    def _save(self) -> None:
        self._remove_old_copies()  # first, so that storage that refuses it does not fill up
        if self._header and self._unsaved:
            name = self._header.new_file_name()
            self._folder.create(name, self._header.encode() + self._body)
            self._copies.append(name)
            self._unsaved = False
            self._remove_old_copies()

    def _remove_old_copies(self) -> None:
        while len(self._copies) > 1:
            self._folder.remove(self._copies[0])
            del self._copies[0]

    def _trim(self) -> None:
        """Make space for a segment. The first one stays, since it shows how the job started."""
        sizes = self._folder.sizes()
        excess = sum(sizes.values()) + 4 * self._segment_bytes - self._limit
        for name in list(sizes)[1:]:
            if excess <= 0:
                break
            self._folder.remove(name)
            excess -= sizes[name]
            self._trimmed = True


class StoredLogs:
    """This agent's log, and the launcher's if it sends it here: the launcher mounts no storage."""

    def __init__(self, plan: AgentPlan, warn: Callable[[str], None]) -> None:
        self._plan, self._warn = plan, warn
        self._loop = asyncio.get_running_loop()
        self._own = segments.source_name(plan.worker)
        self._writers: dict[str, LogWriter] = {}
        capture_log(plan.generation, lambda batch: self._append(self._own, batch, complete=False))

    def append_for_launcher(self, batch: Logged, complete: bool) -> None:
        self._append(segments.LAUNCHER, batch, complete)

    def mark_complete(self) -> None:
        """Record that the launcher has ended an attempt, so that neither log lacks its end."""
        for writer in self._writers.values():
            writer.mark_complete()

    def close(self, succeeded: bool) -> None:
        """Write the remaining lines, and wait a few seconds at most for that."""
        if own := self._writers.get(self._own):
            own.mark_complete()
        for writer in self._writers.values():
            writer.close(succeeded)
        deadline = time.monotonic() + _CLOSE_SECONDS
        for writer in self._writers.values():
            writer.thread.join(max(0, deadline - time.monotonic()))

    def _append(self, source: str, batch: Logged, complete: bool) -> None:
        if limit := self._plan.max_log_bytes:
            if source not in self._writers:
                self._writers[source] = LogWriter(self._folder(source), limit, self._failed)
            self._writers[source].append(batch, complete)

    def _folder(self, source: str) -> LogFolder | BucketLogFolder:
        if bucket := open_bucket(self._plan):
            return BucketLogFolder(bucket, self._plan, source)
        return LogFolder(self._plan, source)

    def _failed(self, error: OSError) -> None:
        message = (
            f"The logs can't be stored in {self._plan.output_dir}: {error.strerror}. "
            "Until they can, they last only as long as their pods."
        )
        with contextlib.suppress(RuntimeError):  # the agent is exiting
            self._loop.call_soon_threadsafe(self._warn, message)
