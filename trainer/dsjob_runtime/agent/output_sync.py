"""A worker's part in syncing a script's output folder with a URL. wire/sync.py has the steps."""

import asyncio
import dataclasses
import errno
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.agent.bucket import Bucket, BucketError, open_bucket, with_retries
from dsjob_runtime.agent.environment import output_directory
from dsjob_runtime.agent.sync_journal import Call, Journal, in_parallel
from dsjob_runtime.agent.synced_folder import LINK_SUFFIX, Stamp, SyncedFolder, is_log, is_synced
from dsjob_runtime.failures import Failure, JobError
from dsjob_runtime.wire.plan import AgentPlan
from dsjob_runtime.wire.sync import Sync, Synced

_SAVE_SECONDS = 300  # a file that stays open for longer is no part of a save


class WorkerSync:
    """Takes the steps. They block, and must not overlap."""

    def __init__(self, bucket: Bucket, folder: SyncedFolder, worker: int) -> None:
        self._bucket, self._folder, self._worker = bucket, folder, worker
        self._writer = ""
        self._stored: dict[str, tuple[Stamp, str]] = {}  # with the version of each one's object
        # The times by which the journal may know this worker's copy of each stored file.
        self._times: dict[str, set[int]] = {}
        self._opened_at: dict[str, float] = {}
        # Of the current round:
        self._scanned: dict[str, Stamp] = {}
        self._frozen: dict[str, Path] = {}
        self._removed: list[str] = []
        self._uploaded: dict[str, str] = {}

    def take(self, command: Sync, cancelled: threading.Event) -> Synced:
        def call(*request: Any) -> Any:
            if cancelled.is_set():
                raise JobError(failures.STORAGE_UNAVAILABLE, "The sync was interrupted")
            return with_retries(lambda: self._bucket.call(*request), command.seconds, cancelled)

        journal = Journal(call, self._bucket.url, command.writer, command.round)
        try:
            reply = self._step(command, call, journal) or Synced()
        except (BucketError, JobError) as error:
            reply = Synced(failure=dataclasses.replace(error.failure, worker=self._worker))
        except Exception as error:  # of the local folder. The launcher must get a reply.
            is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            reason = failures.STORAGE_FULL if is_full else failures.STORAGE_NOT_WRITABLE
            message = f"Can't sync the output folder with {self._bucket.url}: {error}"
            reply = Synced(failure=Failure(reason, message, self._worker))
        return dataclasses.replace(reply, id=command.id, writer=self._writer)

    def _step(self, command: Sync, call: Call, journal: Journal) -> Synced | None:
        match command.step:
            case "claim":
                self._writer = ""
                journal.claim()
            case "restore":
                self._writer = ""
                self._restore(call, journal)
                self._writer = command.writer
            case "scan":
                self._folder.thaw()
                self._scanned = self._folder.scan()
            case "freeze":
                return self._freeze()
            case "settle":
                journal.settle()
            case "upload":
                return self._upload(call, journal)
            case "commit":
                journal.commit()
            case "accept":
                self._folder.thaw()
                self._stored |= {n: (self._scanned[n], v) for n, v in self._uploaded.items()}
                self._times |= {name: {self._scanned[name].mtime_ns} for name in self._uploaded}
                for name in self._removed:
                    del self._stored[name]
                    self._times.pop(name, None)
        return None

    def _restore(self, call: Call, journal: Journal) -> None:
        """Make the folder equal to the bucket."""
        folder = self._folder
        versions = {name: v for name, v in journal.versions().items() if is_synced(name)}
        local = folder.scan()
        kept = {n for n, stamp in local.items() if self._stored.get(n) == (stamp, versions.get(n))}
        self._stored = {name: self._stored[name] for name in kept}
        folder.remove(local.keys() - kept)
        links = {name for name in versions.keys() - kept if name.endswith(LINK_SUFFIX)}
        files = versions.keys() - kept - links
        in_parallel(lambda name: call("download", name, str(folder.make_parents(name))), files)
        for name in links:  # last, so that nothing is written through one
            os.symlink(call("read", name), folder.make_parents(name))
        times = {name: time for name, time in journal.times().items() if name in versions}
        folder.set_times(times)
        self._times = {name: {time} for name, time in times.items()}
        local = folder.scan()
        self._stored = {name: (local[name], versions[name]) for name in local.keys() & versions}

    def _freeze(self) -> Synced:
        """Hold the changed files still, unless the script is saving."""
        files = self._folder.scan()
        moving = {name for name, _ in files.items() ^ self._scanned.items() if not is_log(name)}
        changed = {n: s for n, s in files.items() if self._stored.get(n, (None,))[0] != s}
        saved = {name for name in changed if not is_log(name)}
        unfinished = saved and saved & self._folder.open_for_writing()
        now = time.monotonic()
        self._opened_at = {name: self._opened_at.get(name, now) for name in unfinished}
        saving = {name for name, since in self._opened_at.items() if now - since < _SAVE_SECONDS}
        if busy := saving | (moving - unfinished):
            return Synced(busy=min(busy))
        changed = {name: stamp for name, stamp in changed.items() if name not in unfinished}
        try:
            self._frozen = self._folder.freeze(changed)
        except FileNotFoundError as error:
            return Synced(busy=os.path.basename(error.filename))
        after = self._folder.scan() if changed else files
        if busy := {name for name in saved - unfinished if after.get(name) != files[name]}:
            return Synced(busy=min(busy))
        self._scanned, self._removed = files, sorted(self._stored.keys() - files.keys())
        left_out = min(unfinished, default=None)
        return Synced(changed=bool(changed or self._removed), left_out=left_out)

    def _upload(self, call: Call, journal: Journal) -> Synced:
        frozen, stamps = self._frozen, self._scanned
        self._uploaded = {}
        if not (frozen or self._removed):
            return Synced()
        existing = in_parallel(lambda name: call("version", name), frozen)
        added = [name for name, version in existing.items() if version is None]
        times = {name: stamps[name].mtime_ns for name in frozen}
        journal.announce(self._worker, times, added, self._not_replaced(self._removed, journal))
        for name, mtime in times.items():  # the round may take effect, and never be accepted
            self._times.setdefault(name, set()).add(mtime)

        def upload(name: str) -> str:
            # A log is replaced at once, since a longer one does no harm if the round is undone.
            target = name if existing[name] is None or is_log(name) else journal.staged(name)
            call("upload", target, str(frozen[name]))
            return str(call("version", target))

        self._uploaded = in_parallel(upload, frozen)
        saved = (name for name in frozen if not is_log(name))
        torn = (name for name in saved if not self._folder.is_intact(frozen[name], stamps[name]))
        return Synced(busy=min(torn, default=None))

    def _not_replaced(self, names: list[str], journal: Journal) -> list[str]:
        """Return those of the files that no other worker has stored a newer copy of.

        An object's version can't tell: a copy may change it, and the same contents may keep it.
        """
        times = journal.times() if names else {}
        return [n for n in names if n not in times or times[n] in self._times.get(n, ())]


class OutputSync:
    """Runs the launcher's steps in a thread, so that the agent goes on serving the ranks."""

    def __init__(self, plan: AgentPlan) -> None:
        self._steps: WorkerSync | None = None
        if plan.sync_seconds and (bucket := open_bucket(plan)):
            folder = SyncedFolder(Path(output_directory(plan)), Path(plan.scratch, "spool"))
            self._steps = WorkerSync(bucket, folder, plan.worker)
        self._cancelled = threading.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def is_running(self) -> bool:
        return bool(self._task and not self._task.done())

    def start(self, command: Sync, reply: Callable[[Synced], None]) -> None:
        """Take a step, once the previous one has ended. The launcher has given that one up."""
        self.cancel()
        steps, previous, self._cancelled = self._steps, self._task, threading.Event()

        async def run(cancelled: threading.Event) -> None:
            assert steps
            if previous:
                await previous
            reply(await asyncio.to_thread(steps.take, command, cancelled))

        self._task = asyncio.create_task(run(self._cancelled))

    def cancel(self) -> None:
        self._cancelled.set()
