"""This worker's part in an attempt: MPI's daemon and the ranks."""

import asyncio
import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence

from dsjob_runtime import failures, shim
from dsjob_runtime.agent.environment import (
    daemon_environment,
    node_environment,
    node_variables,
    rank_environment,
    stacks_folder,
)
from dsjob_runtime.agent.leftovers import clear_leftovers
from dsjob_runtime.agent.rank import Rank, Tail
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.agent.shims import Shim, listen_for_shims
from dsjob_runtime.agent.stacks import dump_stacks
from dsjob_runtime.agent.starter import Starter
from dsjob_runtime.commands import CommandError, RankCommand, for_each_rank
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.container import say, say_event
from dsjob_runtime.host.processes import Children
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import AgentPlan

_LAUNCH_SECONDS = 180
_REFERENCE = re.compile(r"\$\((\w+)\)")


class Ranks:
    def __init__(self, plan: AgentPlan, command: list[str], relay: Relay) -> None:
        self._plan = plan
        self._command = RankCommand(command)
        with contextlib.suppress(CommandError):  # only if a variable made it so: then it will fail
            self._command = self._command if plan.per_worker else for_each_rank(command)
        self._relay = relay
        self._children = Children()
        self._starter = Starter(plan, self._command.words(0), self._children, relay)
        self._starting: set[asyncio.Task[None]] = set()
        self._start: p.Start | None = None  # None once the attempt is being stopped
        self._shims: list[Shim] = []
        self._shim_socket = os.path.join(plan.scratch, "shims.sock")
        listen_for_shims(self._shim_socket, self._start_for_shim)
        stacks_folder(plan).mkdir(exist_ok=True)

    def start(self, start: p.Start) -> None:
        self._start = start
        clear_leftovers()
        self._starter.refresh()
        if unused := self._command.unused:
            message = (
                f"dsjob starts the ranks in place of {self._command.tool}, as spec.workers and "
                f"spec.gpusPerWorker say, so these have no effect: {', '.join(unused)}"
            )
            self._relay.send(p.Noted(Notice("UnusedOptions", self._relay.mask(message))))
        if start.by_mpi:
            asyncio.get_running_loop().call_later(_LAUNCH_SECONDS, self._check_launched, start)
            return
        for number in self._own_numbers(start)[: 1 if self._plan.per_worker else None]:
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
        await self._children.terminate(children, seconds)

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
        plan = self._plan
        numbers = self._own_numbers(start) if plan.per_worker else [number]

        def ended(rank: Rank, status: int) -> None:
            for each in numbers:
                self._relay.rank_ended(each)
            # Once we are stopping the ranks, their ends are our doing. Telling mpiexec of one
            # would make it abort those that are still saving.
            if self._start is start:
                if failure := rank.failure(status):
                    say_event(failure.message)
                for each in numbers:
                    self._relay.send(p.RankEnded(each, failure))
                # MPICH signs off in an exit handler, which `os._exit` skips. Told of that rank's
                # end, mpiexec would abort a job whose other ranks are only slower to go.
                if status:
                    tell_mpi(failures.exit_code(status))

        async def begin() -> None:
            await self._starter.warmed()
            if self._start is not start:
                return
            rank, *others = ranks = [Rank(n, plan.worker, ended, plan.per_worker) for n in numbers]
            self._relay.ranks.update(zip(numbers, ranks, strict=True))
            command, environment = self._process_of(start, number, from_mpi)
            try:
                hear = functools.partial(self._relay.output, rank)
                rank.child = self._starter.start(command, environment, hear, fds)
            except OSError as error:
                message = f"Can't run {self._relay.mask(command[0])!r}: {error.strerror}"
                rank.own_account = Failure(failures.COMMAND_NOT_FOUND, message)
                rank.end(127)
            else:
                for other in others:
                    other.child = rank.child
                rank.child.ended.add_done_callback(lambda done: rank.end(done.result()))

        self._starting.add(task := asyncio.create_task(begin()))
        task.add_done_callback(self._starting.discard)

    def _process_of(
        self, start: p.Start, number: int, from_mpi: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        plan, command = self._plan, self._command
        if not plan.per_worker:
            environment = rank_environment(plan, start, number, from_mpi, command.tool)
            return command.words(number % plan.ranks_per_worker), environment
        # The kubelet has left these as they were, as they change while the pod lives.
        known = node_variables(plan, start)
        words = [_REFERENCE.sub(lambda m: known.get(m[1], m[0]), word) for word in command.program]
        return words, node_environment(plan, start)
