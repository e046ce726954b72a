"""The connected agents, and the single queue of all events that the launcher handles."""

import asyncio
from dataclasses import dataclass, field

from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.wire.channel import LINE_LIMIT, Channel, tls_context
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Hello, ToLauncher
from dsjob_runtime.wire.sync import Synced

_MAX_QUEUED_MESSAGES = 4  # of each agent


@dataclass(frozen=True, eq=False)
class AgentConnection:
    """A connected agent, with the Hello that it sent."""

    hello: Hello
    channel: Channel
    queue_slots: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(_MAX_QUEUED_MESSAGES)
    )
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
    log_tail: str


Event = ToLauncher | Disconnected | Terminate | Tick | MpiexecEnded
Delivery = tuple[AgentConnection | None, Event]


class Inbox:
    """The events to handle, in order. An agent with a few of them waiting is not read from."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[tuple[Delivery, asyncio.Semaphore | None]] = asyncio.Queue()

    def __len__(self) -> int:
        return self._queue.qsize()

    def put(self, event: Event, sender: AgentConnection | None = None) -> None:
        """Add an event of the launcher's own."""
        self._queue.put_nowait(((sender, event), None))

    async def put_message(self, message: ToLauncher, sender: AgentConnection) -> None:
        await sender.queue_slots.acquire()
        self._queue.put_nowait(((sender, message), sender.queue_slots))

    async def get(self) -> Delivery:
        delivery, slots = await self._queue.get()
        if slots:
            slots.release()
        return delivery


class AgentRegistry:
    """Accepts the agents' connections, and puts their messages and the clock's ticks in `inbox`."""

    def __init__(self, plan: LauncherPlan, clock: Clock) -> None:
        self.inbox = Inbox()
        # By worker. It includes workers that this generation does not use, which wait for the next.
        self.present: dict[int, AgentConnection] = {}
        self.missing = set(plan.workers)  # the workers of this generation that are not connected
        self._required = frozenset(plan.workers)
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

    def drop(self, agent: AgentConnection) -> None:
        agent.channel.close()
        agent.synced.put_nowait(None)
        if self.present.get(agent.hello.worker) is agent:
            del self.present[agent.hello.worker]
            self.missing |= self._required & {agent.hello.worker}
            self.inbox.put(Disconnected(), agent)

    async def _emit_ticks(self) -> None:
        while True:
            self.inbox.put(Tick())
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
        self.missing.discard(hello.worker)
        message: ToLauncher | None = hello
        while message and self.present.get(hello.worker) is agent:
            if isinstance(message, Synced):  # a sync runs beside whatever reads the inbox
                agent.synced.put_nowait(message)
            else:
                await self.inbox.put_message(message, agent)
            message = await channel.receive(ToLauncher)
        self.drop(agent)

    def _accepts(self, hello: Hello) -> bool:
        """Reject an agent that is newer than this launcher, or older than the one connected.

        A worker on a node that was presumed lost must not displace its replacement.
        """
        current = self.present.get(hello.worker)
        oldest = current.hello.born if current else 0
        return oldest <= hello.born <= self._plan.generation
