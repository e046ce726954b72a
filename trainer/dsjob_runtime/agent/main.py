"""The agent's life: dial the launcher, do as it says, and dial again if it goes away."""

import asyncio
import contextlib
import signal
import time

from dsjob_runtime.agent.ranks import Ranks
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.agent.scribe import Scribe
from dsjob_runtime.agent.storage import Marker
from dsjob_runtime.host.container import own_address, say_event, settle_in
from dsjob_runtime.host.http import serve_pages
from dsjob_runtime.host.ports import free_port
from dsjob_runtime.wire import exits
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.channel import Channel, connect, tls_context
from dsjob_runtime.wire.plan import AgentPlan


class Agent:
    def __init__(self, plan: AgentPlan, command: list[str]) -> None:
        self._plan = plan
        self._relay = Relay(plan)
        self._ranks = Ranks(plan, command, self._relay)
        self._marker = Marker(plan.output_dir)
        self._scribe = Scribe(plan)
        self._scraped = asyncio.Event()
        self._newest = (plan.generation, 0)  # the newest generation and attempt seen
        self._in_attempt = False
        self._leaving = False

    async def run(self) -> int:
        pages = {"/metrics": self._metrics_page, "/healthz": lambda: ("text/plain", b"ok\n")}
        await serve_pages(self._plan.listen_host, self._plan.metrics_port, pages)
        serving = asyncio.ensure_future(self._serve_launchers())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._leave, serving)
        try:
            return await serving
        except asyncio.CancelledError:
            return exits.INTERRUPTED
        finally:
            await self._end_attempt()

    def _metrics_page(self) -> tuple[str, bytes]:
        self._scraped.set()
        return self._relay.metrics.page()

    async def _linger(self) -> None:
        """Until the job's last values have been scraped. SIGTERM ends it, but not our verdict."""
        self._relay.metrics.recall()
        self._scraped.clear()
        with contextlib.suppress(asyncio.TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(self._scraped.wait(), self._plan.linger_seconds)
            await asyncio.sleep(0.5)  # for the page to be sent

    def _leave(self, serving: "asyncio.Future[int]") -> None:
        """The launcher stops all ranks together, so that they can save. We wait for that."""
        self._leaving = True
        self._relay.send(p.Leaving())
        patience = self._plan.grace_seconds + 2 if self._in_attempt else 0
        asyncio.get_running_loop().call_later(patience, serving.cancel)

    async def _serve_launchers(self) -> int:
        while not self._leaving:
            channel = self._relay.launcher = await self._dial()
            plan = self._plan
            channel.send(
                p.Hello(
                    plan.worker, plan.generation, own_address(channel.own_address), self._newest[1]
                )
            )
            dismissal = await self._obey(channel)
            channel.close()
            if dismissal:
                await self._linger()
                return exits.SUCCEEDED if dismissal.succeeded else exits.JOB_FAILED
            await self._end_attempt()  # ranks with no launcher must not go on writing
            await asyncio.sleep(0.2)
        return exits.INTERRUPTED

    async def _dial(self) -> Channel:
        host, port = self._plan.launcher_host, self._plan.channel_port
        context = tls_context(self._plan.job_files, server=False)
        began = complained = time.monotonic()
        while True:
            try:
                return await connect(host, port, context)
            except (OSError, asyncio.TimeoutError) as error:
                now = time.monotonic()
                if now - complained > 30:
                    complained = now
                    say_event(f"Still waiting for the launcher at {host}:{port}: {error!r}")
                await asyncio.sleep(min(0.05 + (now - began) / 20, 1))

    async def _obey(self, channel: Channel) -> p.Dismiss | None:
        """Return when the launcher dismisses us, goes away, or turns out to be a stale one."""
        while order := await channel.receive(p.ToAgent):
            match order:
                case p.Prepare():
                    if (order.generation, order.attempt) <= self._newest:
                        return None
                    self._newest, self._in_attempt = (order.generation, order.attempt), True
                    failure = await asyncio.to_thread(self._marker.write, order.marker)
                    channel.send(p.Prepared(free_port(own_address(channel.own_address)), failure))
                case p.LookFor():
                    look = asyncio.to_thread(self._marker.look_for, order.marker, order.seconds)
                    channel.send(p.Looked(await look))
                case p.Start():
                    self._marker.remove()
                    self._ranks.start(order)
                case p.RunDaemon():
                    self._ranks.run_daemon(order.command)
                case p.Append():
                    self._scribe.append(order.line)
                case p.DumpStacks():
                    channel.send(p.Stacks(await self._ranks.stacks()))
                case p.Stop():
                    await self._ranks.stop(order.seconds)
                    channel.send(p.Done())
                case p.Reap():
                    await self._end_attempt()
                    channel.send(p.Done())
                case p.Dismiss():
                    return order
        return None

    async def _end_attempt(self) -> None:
        await self._ranks.reap()
        self._marker.remove()
        self._in_attempt = False


def main(arguments: list[str]) -> int:
    async def run() -> int:
        return await Agent(settle_in(AgentPlan), arguments).run()

    return asyncio.run(run())
