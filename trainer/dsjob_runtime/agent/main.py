"""The agent's main loop: connect to the launcher, follow its commands, and reconnect if needed."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

from dsjob_runtime.agent.bucket import close_buckets
from dsjob_runtime.agent.environment import output_directory
from dsjob_runtime.agent.live_stacks import serve_stacks
from dsjob_runtime.agent.log_writer import StoredLogs
from dsjob_runtime.agent.metrics_copy import remove_metrics_copy, write_metrics_copy
from dsjob_runtime.agent.output_sync import OutputSync
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.agent.run_log_writer import RunLogWriter
from dsjob_runtime.agent.saved_output import has_saved_output
from dsjob_runtime.agent.storage import open_marker
from dsjob_runtime.agent.supervisor import Supervisor
from dsjob_runtime.host.container import init_container, log_event, own_address
from dsjob_runtime.host.http import serve_pages
from dsjob_runtime.host.ports import free_port
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import exits
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.channel import Channel, connect, tls_context
from dsjob_runtime.wire.plan import NODE_VARIABLE, AgentPlan
from dsjob_runtime.wire.sync import Sync

_METRICS_COPY_SECONDS = 10


class Agent:
    """Runs one worker's share of every attempt, as the launcher directs."""

    def __init__(self, plan: AgentPlan, command: list[str]) -> None:
        self._plan = plan
        self._logs = StoredLogs(plan, self._warn_of_lost_logs)
        log_event(f"Starting worker {plan.worker}")  # a log that lacks this line has been rotated
        self._relay = Relay(plan)
        self._supervisor = Supervisor(plan, command, self._relay)
        self._marker = open_marker(plan)
        self._sync = OutputSync(plan)
        self._run_logs: dict[str, RunLogWriter] = {}
        self._owns_metrics_copy = False
        self._scraped = asyncio.Event()
        self._newest = (plan.generation, 0)  # the newest generation and attempt seen
        self._in_attempt = False
        self._peers = 0  # the workers of the attempt that was started last, this one included
        self._saving: asyncio.Task[None] | None = None  # stops the ranks of a lost launcher
        self._terminating = False

    async def run(self) -> int:
        """Serve until dismissed or terminated, and return the agent's exit code."""
        pages = {"/metrics": self._metrics_page, "/healthz": lambda: ("text/plain", b"ok\n")}
        await serve_pages(self._plan.listen_host, self._plan.metrics_port, pages)
        await serve_stacks(self._plan, self._relay)
        serving = self._serving = asyncio.ensure_future(self._serve_launchers())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._on_sigterm)
        code = exits.INTERRUPTED
        try:
            with contextlib.suppress(asyncio.CancelledError):
                code = await serving
        finally:
            await self._end_attempt()
            self._logs.close(succeeded=code == exits.SUCCEEDED)
            await self._close_run_logs()
            self._sync.cancel()
            close_buckets()
        return code

    async def _close_run_logs(self) -> None:
        while self._run_logs:
            self._run_logs.popitem()[1].close()
        if self._owns_metrics_copy:
            self._owns_metrics_copy = False
            await self._update_metrics_copy(write_metrics_copy)

    async def _update_metrics_copy(self, update: Callable[[AgentPlan], None]) -> None:
        """Run `update` in a thread, and wait for a few seconds at most: the storage may be down."""
        thread = threading.Thread(target=update, args=[self._plan], daemon=True)
        thread.start()
        await asyncio.to_thread(thread.join, _METRICS_COPY_SECONDS)

    def _warn_of_lost_logs(self, message: str) -> None:
        log_event(message)
        self._relay.send(p.Noted(Notice("LogsNotStored", message, warning=True)))

    def _metrics_page(self) -> tuple[str, bytes]:
        self._scraped.set()
        return self._relay.metrics.page()

    async def _linger(self, succeeded: bool) -> None:
        """Stay for the user to inspect a failure, and for the final metrics to be scraped.

        SIGTERM ends the wait, with the same code.
        """
        self._relay.metrics.restore_ended()
        self._scraped.clear()
        with contextlib.suppress(asyncio.TimeoutError, asyncio.CancelledError):
            if not succeeded and (seconds := self._plan.keep_failed_seconds):
                log_event(f"The job has failed. This worker stays for {seconds} s.")
                await asyncio.sleep(seconds)
            await asyncio.wait_for(self._scraped.wait(), self._plan.linger_seconds)
            await asyncio.sleep(0.5)  # for the page to be sent

    def _on_sigterm(self) -> None:
        """Wait for the launcher to stop all ranks together, so that they can save."""
        self._terminating = True
        self._relay.send(p.Leaving())
        timeout = self._plan.grace_seconds + 2 if self._in_attempt or self._sync.is_running else 0
        asyncio.get_running_loop().call_later(timeout, self._serving.cancel)

    async def _serve_launchers(self) -> int:
        while not self._terminating:
            channel = self._relay.launcher = await self._connect()
            hello = p.Hello(
                worker=self._plan.worker,
                born=self._plan.generation,
                address=own_address(channel.own_address),
                last_attempt=self._newest[1],
                node=os.environ.get(NODE_VARIABLE, ""),
                has_run=self._peers > 0,
            )
            channel.send(hello)
            commands: asyncio.Queue[p.ToAgent | None] = asyncio.Queue()
            receiving = asyncio.create_task(self._receive(channel, commands))
            dismissal = await self._handle_commands(channel, commands)
            receiving.cancel()
            channel.close()
            self._sync.cancel()
            if dismissal:
                await self._close_run_logs()
                await self._linger(dismissal.succeeded)
                return exits.SUCCEEDED if dismissal.succeeded else exits.JOB_FAILED
            self._saving = self._saving or asyncio.create_task(self._stop_without_launcher())
            await asyncio.sleep(0.2)
        await self._finish_saving(wait=True)
        return exits.INTERRUPTED

    async def _stop_without_launcher(self) -> None:
        """Let the ranks save and exit. Without a launcher they must not keep writing."""
        if self._relay.ranks:
            log_event("Lost the launcher, so the ranks get SIGTERM")
            await self._supervisor.stop(self._plan.grace_seconds)
        await self._end_attempt()
        if self._terminating:
            self._serving.cancel()

    async def _finish_saving(self, wait: bool) -> None:
        """End the attempt of a lost launcher, at once unless `wait`."""
        if saving := self._saving:
            if not wait:
                saving.cancel()
            await asyncio.wait([saving])
            await self._end_attempt()
            self._saving = None

    async def _connect(self) -> Channel:
        host, port = self._plan.launcher_host, self._plan.channel_port
        context = tls_context(self._plan.job_files, server=False)
        started = last_logged = time.monotonic()
        while True:
            try:
                return await connect(host, port, context)
            except (OSError, asyncio.TimeoutError) as error:
                now = time.monotonic()
                if now - last_logged > 30:
                    last_logged = now
                    log_event(f"Still waiting for the launcher at {host}:{port}: {error!r}")
                await asyncio.sleep(min(0.05 + (now - started) / 20, 1))

    async def _receive(self, channel: Channel, commands: "asyncio.Queue[p.ToAgent | None]") -> None:
        """Queue the commands, and take the launcher's log at once, even during a long Stop."""
        while message := await channel.receive(p.ToAgent):
            if isinstance(message, p.Logged):
                self._logs.append_for_launcher(message, complete=not self._in_attempt)
            else:
                commands.put_nowait(message)
        commands.put_nowait(None)

    async def _handle_commands(
        self, channel: Channel, commands: "asyncio.Queue[p.ToAgent | None]"
    ) -> p.Dismiss | None:
        """Run the launcher's commands until it sends Dismiss, disconnects or proves stale."""
        while command := await commands.get():
            match command:
                case p.Prepare():
                    if (command.generation, command.attempt) <= self._newest:
                        return None
                    # A checkpoint needs every rank, and the same launcher has killed the others.
                    is_successor = command.generation > self._newest[0]
                    await self._finish_saving(is_successor and command.survivors >= self._peers)
                    self._newest = (command.generation, command.attempt)
                    self._in_attempt = True
                    await self._supervisor.health.begin_attempt()
                    failure = await asyncio.to_thread(self._marker.write, command.marker)
                    is_owner = command.is_first and self._plan.is_script and not failure
                    if is_owner and not self._owns_metrics_copy:
                        await self._update_metrics_copy(remove_metrics_copy)
                    self._owns_metrics_copy = is_owner
                    channel.send(p.Prepared(free_port(own_address(channel.own_address)), failure))
                case p.LookFor():
                    lookup = asyncio.to_thread(
                        self._marker.look_for, command.marker, command.seconds
                    )
                    channel.send(p.Looked(await lookup))
                case p.LookForOutput():
                    saved = await asyncio.to_thread(has_saved_output, output_directory(self._plan))
                    channel.send(p.Looked(saved))
                case p.Check():
                    self._supervisor.preflight.start(command)
                case p.StopCheck():
                    self._supervisor.preflight.stop_collective()
                case Sync():
                    self._sync.start(command, channel.send)
                case p.Start():
                    self._peers = command.workers
                    self._relay.metrics.mean_loss = None
                    self._marker.remove()
                    self._supervisor.start(command)
                case p.RunDaemon():
                    self._supervisor.run_daemon(command.command)
                case p.Append():
                    if command.file not in self._run_logs:
                        self._run_logs[command.file] = RunLogWriter(self._plan, command.file)
                    self._run_logs[command.file].append(command.line)
                case p.MeanLoss():
                    self._relay.metrics.mean_loss = command.value
                case p.DumpStacks():
                    channel.send(p.Stacks(await self._supervisor.stacks()))
                case p.Stop():
                    await self._supervisor.stop(command.seconds)
                    channel.send(p.Done())
                case p.Reap():
                    await self._end_attempt()
                    self._logs.mark_complete()
                    channel.send(p.Done())
                case p.Dismiss():
                    return command
        return None

    async def _end_attempt(self) -> None:
        await self._supervisor.reap()
        self._marker.remove()
        self._in_attempt = False


def main(arguments: list[str]) -> int:
    async def run() -> int:
        return await Agent(init_container(AgentPlan), arguments).run()

    return asyncio.run(run())
