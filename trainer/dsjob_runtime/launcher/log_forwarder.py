"""Send the launcher's log to a worker, which stores it."""

import collections
import itertools

from dsjob_runtime.launcher.agents import AgentConnection, AgentRegistry
from dsjob_runtime.wire.protocol import Logged

_BACKLOG_BYTES = 1 << 20


class LogForwarder:
    """Keeps the newest lines, and sends them again to the successor of a worker that is lost."""

    def __init__(self, registry: AgentRegistry) -> None:
        self._registry = registry
        self._backlog: collections.deque[Logged] = collections.deque()
        self._bytes = 0
        self._agent: AgentConnection | None = None
        self._sent = 0  # the number of the first line that this agent lacks

    def append(self, batch: Logged) -> None:
        while self._bytes > _BACKLOG_BYTES:
            self._bytes -= self._backlog.popleft().size
        self._backlog.append(batch)
        self._bytes += batch.size
        present = self._registry.present
        if present and not (self._agent and present.get(self._agent.hello.worker) is self._agent):
            self._agent, self._sent = present[min(present)], 0
        if self._agent and not self._agent.channel.congested:
            unsent = itertools.takewhile(lambda b: b.first >= self._sent, reversed(self._backlog))
            for each in reversed(list(unsent)):
                self._agent.channel.send(each)
            self._sent = batch.end
