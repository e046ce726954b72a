"""The connected agents, and the single queue of all events that the launcher handles."""

import asyncio
from dataclasses import dataclass, field

from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.wire.channel import LINE_LIMIT, Channel, tls_context
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Hello, ToLauncher
from dsjob_runtime.wire.sync import Synced


@dataclass(frozen=True, eq=False)
class AgentConnection:
    """A connected agent, with the Hello that it sent."""

    hello: Hello
    channel: Channel
    synced: asyncio.Queue[Synced | None] = field(default_factory=asyncio.Queue)  # None: it is lost


@dataclass(frozen=True)
class Disconnected:
    """An agent's connection ended."""


@dataclass(frozen=True)
class Terminate:
    """The launcher got SIGTERM."""


@dataclass(frozen=True)
class Tick:
    """A second has passed."""


@dataclass(frozen=True)
class MpiexecEnded:
    status: int


Event = ToLauncher | Disconnected | Terminate | Tick | MpiexecEnded


class AgentRegistry:
    """Accepts the agents' connections, and puts their messages and the clock's ticks in `inbox`."""

    def __init__(self, plan: LauncherPlan, clock: Clock) -> None:
        self.inbox: asyncio.Queue[tuple[AgentConnection | None, Event]] = asyncio.Queue()
        # By worker. It includes workers that this generation does not use, which wait for the next.
        self.present: dict[int, AgentConnection] = {}
        self._plan = plan
        self._clock = clock

    async def listen(self) -> None:
        self._server = await asyncio.start_server(
            self._serve,
            self._plan.listen_host,
            self._plan.channel_port,
            ssl=tls_context(self._plan.job_files, server=True),
            ssl_handshake_timeout=10,
            limit=LINE_LIMIT,
            backlog=4096,
        )
        self._ticker = asyncio.create_task(self._emit_ticks())

    def missing(self) -> list[int]:
        """Return the workers of this generation that are not connected."""
        return [worker for worker in self._plan.workers if worker not in self.present]

    def drop(self, agent: AgentConnection) -> None:
        agent.channel.close()
        agent.synced.put_nowait(None)
        if self.present.get(agent.hello.worker) is agent:
            del self.present[agent.hello.worker]
            self.inbox.put_nowait((agent, Disconnected()))

    async def _emit_ticks(self) -> None:
        while True:
            self.inbox.put_nowait((None, Tick()))
            await self._clock.tick()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        hello = await channel.receive(ToLauncher)
        if not isinstance(hello, Hello) or not self._accepts(hello):
            channel.close()
            return
        if earlier := self.present.get(hello.worker):
            self.drop(earlier)
        agent = self.present[hello.worker] = AgentConnection(hello, channel)
        message: ToLauncher | None = hello
        while message and self.present.get(hello.worker) is agent:
            if isinstance(message, Synced):
                agent.synced.put_nowait(message)
            else:
                self.inbox.put_nowait((agent, message))
            message = await channel.receive(ToLauncher)
        self.drop(agent)

    def _accepts(self, hello: Hello) -> bool:
        """Reject an agent that is newer than this launcher, or older than the one connected.

        A worker on a node that was presumed lost must not displace its replacement.
        """
        current = self.present.get(hello.worker)
        oldest = current.hello.born if current else 0
        return oldest <= hello.born <= self._plan.generation
