"""The agents of one attempt: send them commands, and receive the events that concern it."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from dsjob_runtime.launcher.agents import AgentRegistry, Disconnected, Event, Terminate
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.status import StatusTracker
from dsjob_runtime.wire import protocol as p

T = TypeVar("T")

_REAP_SECONDS = 60


class Interrupted(Exception):
    """The attempt was ended by SIGTERM or a lost worker, and not by a rank's failure."""


class Workers:
    """The connections that an attempt began with. A worker that reconnects waits for the next."""

    def __init__(
        self, workers: list[int], registry: AgentRegistry, tracker: StatusTracker, clock: Clock
    ) -> None:
        self.agents = {worker: registry.present[worker] for worker in workers}  # in rank order
        self.nodes = {worker: agent.hello.node for worker, agent in self.agents.items()}
        self.disconnected: set[int] = set()
        self.leaving: set[int] = set()  # they got SIGTERM
        self.gpu_faults: list[tuple[int, p.GpuFault]] = []
        self._registry = registry
        self._tracker = tracker
        self._clock = clock

    def send(self, worker: int, command: p.ToAgent) -> None:
        self.agents[worker].channel.send(command)

    async def request_all(
        self, request: Callable[[int], p.ToAgent], reply_type: type[T]
    ) -> dict[int, T]:
        """Send each agent `request(position)`, and return the replies by worker, in that order."""
        for position, worker in enumerate(self.agents):
            self.send(worker, request(position))
        replies: dict[int | None, T] = {}
        while len(replies) < len(self.agents):
            sender, event = await self.next_event()
            if isinstance(event, reply_type):
                replies[sender] = event
        return {worker: replies[worker] for worker in self.agents}

    async def broadcast(self, command: p.Stop | p.Reap) -> None:
        """Send a command to every connected agent, and wait until each has finished it."""
        busy = self.agents.keys() - self.disconnected
        report = self._tracker.report
        deadline = self._clock.now() + _REAP_SECONDS
        for worker in busy:
            self.send(worker, command)
        while busy:
            with contextlib.suppress(Interrupted):
                sender, event = await self.next_event()
                if sender is not None and isinstance(event, p.Done):
                    busy.discard(sender)
            busy -= self.disconnected
            # The kernel can't kill a process that is stuck in a driver.
            if isinstance(command, p.Reap) and self._clock.now() > deadline:
                report.stuck_workers = sorted(busy)
                if busy and report.state != "restarting":
                    self._tracker.enter("restarting", f"Worker {report.stuck_workers[0]} is stuck")
                if busy <= {worker for worker, fault in self.gpu_faults if fault.fatal}:
                    return  # that fault is the verdict, and the pods are replaced either way

    def drop_leaving(self) -> None:
        """Disconnect the agents that got SIGTERM, which lets them exit."""
        for worker in self.leaving:
            self._registry.drop(self.agents[worker])

    async def next_event(self) -> tuple[int | None, Event]:
        """Return the next event and its worker. Raises Interrupted on SIGTERM or a lost worker."""
        sender, event = await self._registry.inbox.get()
        if isinstance(event, Terminate):
            raise Interrupted("Stopping on request")
        if not sender:
            return None, event
        worker = sender.hello.worker
        if self.agents.get(worker) is not sender or worker in self.disconnected:
            return None, Disconnected()
        if isinstance(event, p.Output | p.Updates | p.Noted):
            self._tracker.on_message(event)
        elif isinstance(event, p.GpuFault):
            self.gpu_faults.append((worker, event))
        elif isinstance(event, p.Leaving):
            self.leaving.add(worker)
            raise Interrupted(f"Worker {worker} is being shut down")
        elif isinstance(event, Disconnected):
            self.disconnected.add(worker)
            raise Interrupted(f"Lost the connection to worker {worker}")
        return worker, event
