"""Starting a rank's process: from the warm spare where that is safe, and otherwise cold."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from dsjob_runtime.agent.environment import worker_environment
from dsjob_runtime.agent.preloads import plan_preload
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.agent.spare import Spare
from dsjob_runtime.host.container import say
from dsjob_runtime.host.processes import Child, Children, OnLines
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import AgentPlan

_WARMING_SECONDS = 150


class Starter:
    def __init__(
        self, plan: AgentPlan, command: list[str], children: Children, relay: Relay
    ) -> None:
        self._plan, self._command, self._children, self._relay = plan, command, children, relay
        self._spare: Spare | None = None
        self.refresh()

    @property
    def lasting(self) -> list[int]:
        """The processes that outlive an attempt."""
        spare = self._spare
        return [spare.process.pid] if spare and not spare.process.ended.done() else []

    def refresh(self) -> None:
        """Before each attempt, since the script may have changed or the spare been killed."""
        environment = worker_environment(self._plan)
        is_wanted = self._plan.warm_spare and not self._plan.per_worker
        preload = plan_preload(self._command, environment) if is_wanted else None
        if self._spare and (self._spare.preload != preload or self._spare.is_spent):
            self._spare.close()
            self._spare = None
        if preload and not self._spare:
            with contextlib.suppress(OSError):  # a cold start will say what is wrong
                self._spare = Spare(preload, environment, self._children, self._hear)

    async def warmed(self) -> None:
        """Waiting costs nothing: a cold rank would do the same imports."""
        if spare := self._spare:
            await asyncio.wait([spare.ready], timeout=_WARMING_SECONDS)
            if not (spare.ready.done() and spare.ready.result()):
                message = "A warm spare could not be made, so ranks start cold. See a worker's log."
                self._relay.send(p.Noted(Notice("NoWarmSpare", message)))

    def start(
        self,
        command: list[str],
        environment: Mapping[str, str],
        on_lines: OnLines,
        fds: Sequence[int],
    ) -> Child:
        """`command` differs from the spare's only in the program's own arguments."""
        spare = self._spare
        is_warm = spare and spare.ready.done() and spare.ready.result()
        child = spare.fork(command, environment, on_lines, fds) if spare and is_warm else None
        return child or self._children.start(command, environment, on_lines, pass_fds=fds)

    def _hear(self, lines: list[str]) -> None:
        say(*(f"[spare] {self._relay.mask(line)}" for line in lines))
