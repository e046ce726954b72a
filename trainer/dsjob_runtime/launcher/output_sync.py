"""Sync a script's output folders with a URL around an attempt. wire/sync.py has the steps."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Sequence

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure, JobError
from dsjob_runtime.host.container import log_event
from dsjob_runtime.launcher.agents import AgentConnection
from dsjob_runtime.launcher.status import StatusTracker
from dsjob_runtime.launcher.workers import Interrupted, Workers
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.sync import NOT_SYNCED, UPLOAD_FAILED, Sync, Synced, SyncStep

# How long an outage is waited for. At the job's start it is more likely a wrong endpoint.
_BRIEF_SECONDS = 20
_PATIENT_SECONDS = 600
# How long the folders must not change, on each try. A save has gaps between its files, so a pause
# is better, but some scripts never stop writing.
_QUIET_SECONDS = (1, 1, 1, 1, 1, 0, 0, 0)
_BEHIND_SECONDS = 600

_ids = itertools.count(1)


class _PutOff(JobError):
    """A file was being written."""


class OutputSync:
    """The sync of one attempt. It does nothing unless the job is a script with a URL as output."""

    def __init__(self, plan: LauncherPlan, workers: Workers, tracker: StatusTracker) -> None:
        self._plan, self._workers, self._tracker = plan, workers, tracker
        self._agents = list(workers.agents.values())
        self._writer = self._round = ""
        self._seconds: float = _BRIEF_SECONDS
        self._ended = asyncio.Event()
        self._periodic: asyncio.Task[None] | None = None

    async def begin(self) -> None:
        """Restore the folders, and upload them from now on. Raises JobError or Interrupted."""
        if not self._plan.sync_seconds:
            return
        restore = asyncio.create_task(self._restore())
        events = asyncio.create_task(self._read_events(interruptible=True))
        done, _ = await asyncio.wait([restore, events], return_when=asyncio.FIRST_COMPLETED)
        restore.cancel()
        events.cancel()
        await asyncio.gather(*done)
        self._periodic = asyncio.create_task(self._upload_periodically())

    async def finish(self, succeeded: bool) -> Failure | None:
        """Upload what the ranks have left, and return the failure if that can't be done.

        Raises Interrupted if they succeeded, but a worker is lost first.
        """
        if not self._periodic:
            return None
        self._ended.set()
        events = asyncio.create_task(self._read_events(interruptible=False))
        try:
            await self._periodic
            return await self._upload_at_end(succeeded)
        finally:
            events.cancel()

    async def _read_events(self, interruptible: bool) -> None:
        """Empty the inbox, since an agent whose messages wait there is not read from."""
        while True:
            try:
                await self._workers.next_event()
            except Interrupted:
                if interruptible:
                    raise

    async def _restore(self) -> None:
        self._tracker.enter(self._tracker.report.state, "Restoring the output folder")
        size = f"{len(self._agents)}-"
        self._writer, *others = {reply.writer for reply in await self._ask("join")}
        if self._writer or others or self._plan.generation > 1:
            self._seconds = _PATIENT_SECONDS
        # Files that the last attempt left unsynced are of use only if no worker's share is lost.
        if self._writer.startswith(size) and not others:
            await self._upload([0])
        self._writer = size + secrets.token_hex(8)
        await self._ask("claim", first_only=True)
        await self._ask("restore")

    async def _upload_periodically(self) -> None:
        self._seconds, synced_at = _BRIEF_SECONDS, time.monotonic()
        warned = False
        with contextlib.suppress(Interrupted):
            while not await _is_set_within(self._ended, self._plan.sync_seconds):
                try:
                    await self._upload(_QUIET_SECONDS, self._ended)
                    if warned:
                        log_event("The output folder is synced again")
                    synced_at, warned = time.monotonic(), False
                except JobError as error:
                    is_late = time.monotonic() - synced_at > _BEHIND_SECONDS
                    if not warned and (is_late or not isinstance(error, _PutOff)):
                        self._warn(NOT_SYNCED, f"The output folder is not synced, for now. {error}")
                        warned = True

    async def _upload_at_end(self, succeeded: bool) -> Failure | None:
        self._seconds = _PATIENT_SECONDS if succeeded else _BRIEF_SECONDS
        if succeeded:
            self._tracker.enter(self._tracker.report.state, "Uploading the output folder")
        try:
            await self._upload([0, 0, 0])
        except JobError as error:
            self._warn(UPLOAD_FAILED, f"The last changes to the output were not uploaded. {error}")
            return error.failure
        except Interrupted:
            if succeeded:
                self._tracker.enter("restarting", "Lost a worker before its output was uploaded")
                raise
        return None

    async def _upload(self, pauses: Sequence[float], ended: asyncio.Event | None = None) -> None:
        """Run a round, with one try for each of `pauses`."""
        self._round = secrets.token_hex(8)
        for number, pause in enumerate(pauses, 1):
            await self._ask("scan")
            if ended and await _is_set_within(ended, pause):
                return
            try:
                frozen = await self._ask("freeze")
                break
            except _PutOff:
                if number == len(pauses):
                    raise
        if name := min(filter(None, (reply.left_out for reply in frozen)), default=None):
            message = f"{name!r} stays open for writing, and is not uploaded until it is closed."
            self._warn(NOT_SYNCED, message)
        if any(reply.changed for reply in frozen):
            await self._ask("settle", first_only=True)
            await self._ask("upload")
            await self._ask("commit", first_only=True)
            await self._ask("accept")

    async def _ask(self, step: SyncStep, first_only: bool = False) -> list[Synced]:
        """Have the workers take a step. Raises JobError, or Interrupted if one is lost."""
        agents = self._agents[:1] if first_only else self._agents
        command = Sync(step, next(_ids), self._writer, self._round, self._seconds)
        for agent in agents:
            agent.channel.send(command)
        waits = [asyncio.ensure_future(self._reply(agent, command)) for agent in agents]
        try:
            replies = await asyncio.gather(*waits)
        finally:
            for wait in waits:
                wait.cancel()
        for agent, reply in zip(agents, replies, strict=True):
            if failure := reply.failure:
                raise JobError(failure.reason, failure.message, failure.worker)
            if reply.busy:
                message = f"{reply.busy!r} on worker {agent.hello.worker} is being written."
                raise _PutOff(failures.STORAGE_UNAVAILABLE, message)
        return replies

    async def _reply(self, agent: AgentConnection, command: Sync) -> Synced:
        while reply := await agent.synced.get():
            if reply.id == command.id:
                return reply
        agent.synced.put_nowait(None)  # for the next step
        raise Interrupted(f"Lost the connection to worker {agent.hello.worker}")

    def _warn(self, reason: str, message: str) -> None:
        self._tracker.notice(Notice(reason, message, warning=True))


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)
    return event.is_set()
