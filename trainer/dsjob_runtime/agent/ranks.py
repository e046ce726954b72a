"""This worker's part in an attempt: MPI's daemon and the ranks."""

import asyncio
import functools
import os
import signal
from collections.abc import Callable, Mapping, Sequence

from dsjob_runtime import failures, shim
from dsjob_runtime import protocol as p
from dsjob_runtime.agent.environment import daemon_environment, rank_environment
from dsjob_runtime.agent.leftovers import clear_leftovers
from dsjob_runtime.agent.rank import Rank, Tail
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.agent.shims import Shim, listen_for_shims
from dsjob_runtime.agent.stacks import dump_stacks
from dsjob_runtime.agent.starter import Starter
from dsjob_runtime.failures import Failure
from dsjob_runtime.host import say, say_event
from dsjob_runtime.plan import AgentPlan
from dsjob_runtime.processes import Children

_LAUNCH_SECONDS = 180


class Ranks:
    def __init__(self, plan: AgentPlan, command: list[str], relay: Relay) -> None:
        self._plan = plan
        self._command = command
        self._relay = relay
        self._children = Children()
        self._starter = Starter(plan, command, self._children, relay)
        self._starting: set[asyncio.Task[None]] = set()
        self._start: p.Start | None = None  # None once the attempt is being stopped
        self._shims: list[Shim] = []
        self._shim_socket = os.path.join(plan.scratch, "shims.sock")
        listen_for_shims(self._shim_socket, self._start_for_shim)

    def start(self, start: p.Start) -> None:
        self._start = start
        clear_leftovers()
        self._starter.refresh()
        if start.by_mpi:
            asyncio.get_running_loop().call_later(_LAUNCH_SECONDS, self._check_launched, start)
            return
        for number in self._own_numbers(start):
            self._start_rank(start, number, {}, (), lambda code: None)

    def run_daemon(self, command: str) -> None:
        if not (start := self._start):
            return
        tail = Tail()

        def hear(lines: list[str]) -> None:
            tail.extend(lines)
            say(*(f"[mpi] {line}" for line in lines))

        def ended(done: "asyncio.Future[int]") -> None:
            if self._start is start:
                worker, status = self._plan.worker, done.result()
                message = f"MPI's daemon on worker {worker} {failures.describe_exit(status)}"
                failure = Failure(failures.LAUNCH_ERROR, message, worker, log_tail=str(tail))
                self._relay.send(p.DaemonEnded(failure if status else None))

        environment = {**daemon_environment(), shim.SOCKET_VARIABLE: self._shim_socket}
        daemon = self._children.start(["/bin/sh", "-c", command], environment, hear)
        daemon.ended.add_done_callback(ended)

    async def stop(self, seconds: float) -> None:
        """Ask the ranks to save and end. Not their children: a save may need the data loader."""
        self._start = None
        children = [rank.child for rank in self._relay.ranks.values() if rank.child]
        for child in children:
            child.signal(signal.SIGTERM)
        if children:
            await asyncio.wait([child.ended for child in children], timeout=seconds)

    async def stacks(self) -> list[p.Stack]:
        return await dump_stacks(self._plan, list(self._relay.ranks.values()), self._relay.mask)

    async def reap(self) -> None:
        self._start = None
        await self._children.kill_all(but=self._starter.lasting)
        self._relay.forget_ranks()
        while self._shims:
            self._shims.pop().close()

    def _check_launched(self, start: p.Start) -> None:
        if self._start is start and len(self._shims) < self._plan.ranks_per_worker:
            worker = self._plan.worker
            message = f"mpiexec did not start the ranks of worker {worker} in {_LAUNCH_SECONDS} s"
            self._relay.send(p.DaemonEnded(Failure(failures.LAUNCH_ERROR, message, worker)))

    def _own_numbers(self, start: p.Start) -> range:
        first = start.position * self._plan.ranks_per_worker
        return range(first, first + self._plan.ranks_per_worker)

    def _start_for_shim(self, caller: Shim) -> None:
        if not (start := self._start):
            caller.close()
        elif caller.rank not in self._own_numbers(start):
            message = f"mpiexec put rank {caller.rank} on worker {self._plan.worker}"
            self._relay.send(p.DaemonEnded(Failure(failures.LAUNCH_ERROR, message)))
            caller.close()
        else:
            # Should the shim be killed, mpiexec has given up, and the launcher will say Reap.
            self._shims.append(caller)
            self._start_rank(start, caller.rank, caller.environment, caller.fds, caller.exit_with)

    def _start_rank(
        self,
        start: p.Start,
        number: int,
        from_mpi: Mapping[str, str],
        fds: Sequence[int],
        tell_mpi: Callable[[int], None],
    ) -> None:
        def ended(rank: Rank, status: int) -> None:
            self._relay.rank_ended(rank)
            # Once we are stopping the ranks, their ends are our doing. Telling mpiexec of one
            # would make it abort those that are still saving.
            if self._start is start:
                if failure := rank.failure(status):
                    say_event(failure.message)
                self._relay.send(p.RankEnded(number, failure))
                tell_mpi(failures.exit_code(status))

        async def begin() -> None:
            await self._starter.warmed()
            if self._start is not start:
                return
            rank = self._relay.ranks[number] = Rank(number, self._plan.worker, ended)
            environment = rank_environment(self._plan, start, number, from_mpi)
            try:
                hear = functools.partial(self._relay.output, rank)
                rank.child = self._starter.start(environment, hear, fds)
            except OSError as error:
                message = f"Can't run {self._relay.mask(self._command[0])!r}: {error.strerror}"
                rank.own_account = Failure(failures.COMMAND_NOT_FOUND, message)
                rank.end(127)
            else:
                rank.child.ended.add_done_callback(lambda done: rank.end(done.result()))

        self._starting.add(task := asyncio.create_task(begin()))
        task.add_done_callback(self._starting.discard)
