"""The agents that have dialled in, and one inbox for all that happens to the launcher."""

import asyncio
from dataclasses import dataclass

from dsjob_runtime.wire.channel import LINE_LIMIT, Channel, tls_context
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Hello, ToLauncher


@dataclass(frozen=True, eq=False)
class Member:
    hello: Hello
    channel: Channel


@dataclass(frozen=True)
class Left:
    """A member's connection ended."""


@dataclass(frozen=True)
class Terminate:
    """The launcher got SIGTERM."""


@dataclass(frozen=True)
class Tick:
    """A second has passed."""


@dataclass(frozen=True)
class MpiexecEnded:
    status: int


Happening = ToLauncher | Left | Terminate | Tick | MpiexecEnded


class Members:
    def __init__(self, plan: LauncherPlan) -> None:
        self.inbox: asyncio.Queue[tuple[Member | None, Happening]] = asyncio.Queue()
        # Also workers that this generation does not use. They wait here for the next one.
        self.present: dict[int, Member] = {}
        self._plan = plan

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
        self._tick()

    def missing(self) -> list[int]:
        return [worker for worker in self._plan.workers if worker not in self.present]

    def drop(self, member: Member) -> None:
        member.channel.close()
        if self.present.get(member.hello.worker) is member:
            del self.present[member.hello.worker]
            self.inbox.put_nowait((member, Left()))

    def _tick(self) -> None:
        asyncio.get_running_loop().call_later(1, self._tick)
        self.inbox.put_nowait((None, Tick()))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        channel = Channel(reader, writer)
        hello = await channel.receive(ToLauncher)
        if not isinstance(hello, Hello) or not self._is_welcome(hello):
            channel.close()
            return
        if earlier := self.present.get(hello.worker):
            self.drop(earlier)
        member = self.present[hello.worker] = Member(hello, channel)
        message: ToLauncher | None = hello
        while message and self.present.get(hello.worker) is member:
            self.inbox.put_nowait((member, message))
            message = await channel.receive(ToLauncher)
        self.drop(member)

    def _is_welcome(self, hello: Hello) -> bool:
        """A worker on a node that was given up for lost must not displace its replacement."""
        holder = self.present.get(hello.worker)
        oldest = holder.hello.born if holder else 0
        return oldest <= hello.born <= self._plan.generation
