"""Start and stop this worker's processes in an attempt: MPI's daemon and the ranks."""

import asyncio
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence

from dsjob_runtime import failures
from dsjob_runtime.agent.bucket import bucket_pids
from dsjob_runtime.agent.cleanup import remove_stale_files
from dsjob_runtime.agent.environment import (
    daemon_environment,
    node_environment,
    node_variables,
    rank_environment,
    snapshots_folder,
    stacks_folder,
)
from dsjob_runtime.agent.gpu_health import GpuHealth
from dsjob_runtime.agent.preflight import Preflight
from dsjob_runtime.agent.rank import Rank, Tail
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.agent.shims import Shim, listen_for_shims
from dsjob_runtime.agent.snapshots import create_snapshot_files, remove_snapshot_files
from dsjob_runtime.agent.stacks import dump_stacks
from dsjob_runtime.agent.starter import Starter
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.container import log_event, log_lines
from dsjob_runtime.host.processes import Children, terminate_processes
from dsjob_runtime.mpi import shim
from dsjob_runtime.rank.command import CommandError, RankCommand, parse_rank_command
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import AgentPlan

_LAUNCH_SECONDS = 180
_REFERENCE = re.compile(r"\$\((\w+)\)")


class Supervisor:
    """Supervises the worker's ranks and MPI daemon across attempts."""

    def __init__(self, plan: AgentPlan, command: list[str], relay: Relay) -> None:
        self._plan = plan
        self._command = RankCommand(command)
        if not plan.per_worker:
            # The spec was validated, so only an expanded variable can make the command invalid.
            # It is then run as it is, and fails.
            with contextlib.suppress(CommandError):
                self._command = parse_rank_command(command)
        self._relay = relay
        self._children = Children()
        self.health = GpuHealth(plan.gpus or plan.ranks_per_worker, relay.send)
        self.preflight = Preflight(plan, self._children, relay)
        self._starter = Starter(plan, self._command.argv(0), self._children, relay)
        self._starting: set[asyncio.Task[None]] = set()
        self._start: p.Start | None = None  # None once the attempt is being stopped
        self._shims: list[Shim] = []
        self._shim_socket = os.path.join(plan.scratch, "shims.sock")
        listen_for_shims(self._shim_socket, self._start_for_shim)
        stacks_folder(plan).mkdir(exist_ok=True)
        create_snapshot_files(snapshots_folder(plan), plan.ranks_per_worker)

    def start(self, start: p.Start) -> None:
        """Begin an attempt. Under MPI, each rank starts only when its shim connects."""
        self._start = start
        self._relay.updates.seconds = start.update_seconds
        remove_stale_files()
        self._starter.refresh()
        if unused := self._command.unused:
            message = (
                f"dsjob starts the ranks instead of {self._command.tool}, from spec.workers and "
                f"spec.gpusPerWorker, so these have no effect: {', '.join(unused)}"
            )
            self._relay.send(p.Noted(Notice("UnusedOptions", self._relay.redact(message))))
        if start.by_mpi:
            asyncio.get_running_loop().call_later(_LAUNCH_SECONDS, self._check_launched, start)
            return
        numbers = self._assigned_ranks(start)
        for number in numbers[:1] if self._plan.per_worker else numbers:
            self._start_rank(start, number, from_mpi={}, fds=(), notify_mpi=lambda code: None)

    def run_daemon(self, command: str) -> None:
        """Run the command that mpiexec passed to its remote shell."""
        if not (start := self._start):
            return
        tail = Tail()

        def on_output(lines: list[str]) -> None:
            tail.extend(lines)
            log_lines(*(f"[mpi] {line}" for line in lines))

        def ended(done: "asyncio.Future[int]") -> None:
            if self._start is start:
                worker, status = self._plan.worker, done.result()
                message = f"MPI's daemon on worker {worker} {failures.describe_exit(status)}"
                failure = Failure(failures.LAUNCH_ERROR, message, worker, log_tail=str(tail))
                self._relay.send(p.DaemonEnded(failure if status else None))

        environment = {**daemon_environment(), shim.SOCKET_VARIABLE: self._shim_socket}
        daemon = self._children.start(["/bin/sh", "-c", command], environment, on_output)
        daemon.ended.add_done_callback(ended)

    async def stop(self, seconds: float) -> None:
        """Send SIGTERM to the ranks and wait. Their children are spared: a save may need them."""
        self._start = None
        deadline = time.monotonic() + seconds
        ranks = [rank for rank in self._relay.ranks.values() if rank.child]
        # A launcher such as torchrun would signal their data loaders too, or kill them early.
        savers = [rank.saver for rank in ranks if rank.saver]
        if len(savers) == len(ranks):
            await terminate_processes(savers, seconds)
        children = [rank.child for rank in ranks if rank.child]
        await self._children.terminate(children, deadline - time.monotonic())

    async def stacks(self) -> list[p.Stack]:
        return await dump_stacks(self._plan, list(self._relay.ranks.values()), self._relay.redact)

    async def reap(self) -> None:
        """Kill every process of the attempt. Only the warm spare survives."""
        self._start = None
        self.preflight.cancel()
        await self._children.kill_all(keep=[*self._starter.persistent_pids, *bucket_pids()])
        self._relay.forget_ranks()
        while self._shims:
            self._shims.pop().close()
        await self.health.end_attempt()

    def _check_launched(self, start: p.Start) -> None:
        if self._start is start and len(self._shims) < self._plan.ranks_per_worker:
            worker = self._plan.worker
            message = f"mpiexec did not start the ranks of worker {worker} in {_LAUNCH_SECONDS} s"
            self._relay.send(p.DaemonEnded(Failure(failures.LAUNCH_ERROR, message, worker)))

    def _assigned_ranks(self, start: p.Start) -> range:
        first = start.position * self._plan.ranks_per_worker
        return range(first, first + self._plan.ranks_per_worker)

    def _gpu(self, rank: int) -> str:
        """Name the GPU of a rank, if each has its own."""
        plan, uuids = self._plan, self.health.uuids
        if plan.gpus != plan.ranks_per_worker:
            return ""
        index = rank % plan.gpus
        # That variable may give CUDA another order than NVML's.
        is_in_order = plan.gpus == 1 or "CUDA_VISIBLE_DEVICES" not in os.environ
        return uuids[index] if is_in_order and len(uuids) == plan.gpus else f"GPU {index}"

    def _start_for_shim(self, connection: Shim) -> None:
        if not (start := self._start):
            connection.close()
        elif connection.rank not in self._assigned_ranks(start):
            message = f"mpiexec put rank {connection.rank} on worker {self._plan.worker}"
            self._relay.send(p.DaemonEnded(Failure(failures.LAUNCH_ERROR, message)))
            connection.close()
        else:
            # If the shim is killed, mpiexec has aborted, and the launcher will send Reap.
            self._shims.append(connection)
            self._start_rank(
                start, connection.rank, connection.environment, connection.fds, connection.exit_with
            )

    def _start_rank(
        self,
        start: p.Start,
        number: int,
        from_mpi: Mapping[str, str],
        fds: Sequence[int],
        notify_mpi: Callable[[int], None],
    ) -> None:
        plan = self._plan
        numbers = self._assigned_ranks(start) if plan.per_worker else [number]

        def ended(rank: Rank, status: int) -> None:
            for each in numbers:
                self._relay.rank_ended(each)
            # Exits during a stop are expected. Reporting one to mpiexec would make it abort the
            # ranks that are still saving.
            if self._start is start:
                if failure := rank.failure(status):
                    log_event(failure.message)
                    if failure.reason == failures.HOST_OUT_OF_MEMORY:  # they may be the cause
                        remove_snapshot_files(snapshots_folder(plan))
                for each in numbers:
                    self._relay.send(p.RankEnded(each, failure))
                # MPICH disconnects in an exit handler, which `os._exit` skips. If mpiexec saw that
                # rank exit, it would abort the ranks that are merely slower to finish.
                if status:
                    notify_mpi(failures.exit_code(status))

        async def launch() -> None:
            await self._starter.wait_until_warm()
            if self._start is not start:
                return
            ranks = [
                Rank(n, plan.worker, on_end=ended, is_per_worker=plan.per_worker, gpu=self._gpu(n))
                for n in numbers
            ]
            rank, *others = ranks
            self._relay.ranks.update(zip(numbers, ranks, strict=True))
            command, environment = self._command_for(start, number, from_mpi)
            try:
                on_output = functools.partial(self._relay.output, rank)
                rank.child = self._starter.start(command, environment, on_output, fds)
            except OSError as error:
                message = f"Can't run {self._relay.redact(command[0])!r}: {error.strerror}"
                rank.reported_failure = Failure(failures.COMMAND_NOT_FOUND, message)
                rank.end(127)
            else:
                for other in others:
                    other.child = rank.child
                rank.child.ended.add_done_callback(lambda done: rank.end(done.result()))

        task = asyncio.create_task(launch())
        self._starting.add(task)  # the event loop keeps only a weak reference
        task.add_done_callback(self._starting.discard)

    def _command_for(
        self, start: p.Start, number: int, from_mpi: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """Return the argument vector and the environment of a rank."""
        plan = self._plan
        command = self._command
        if not plan.per_worker:
            environment = rank_environment(plan, start, number, from_mpi, command.tool)
            return command.argv(number % plan.ranks_per_worker), environment
        # The kubelet could not expand these $(NAME) references: they change during the pod's life.
        variables = node_variables(plan, start)
        argv = [
            _REFERENCE.sub(lambda m: variables.get(m[1], m[0]), argument)
            for argument in command.program
        ]
        return argv, node_environment(plan, start)
