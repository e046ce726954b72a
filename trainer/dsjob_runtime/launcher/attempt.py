"""One attempt: check the workers, start the ranks, monitor them, and clean up."""

import asyncio
import contextlib
import dataclasses
import functools
import secrets
import time
from itertools import islice

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure, JobError
from dsjob_runtime.host.container import log_event, log_lines, own_address
from dsjob_runtime.launcher.agents import AgentRegistry, MpiexecEnded
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.limits import EditableLimits
from dsjob_runtime.launcher.mpi import Mpiexec
from dsjob_runtime.launcher.output_sync import OutputSync
from dsjob_runtime.launcher.preflight import find_faulty_workers, run_checks
from dsjob_runtime.launcher.status import StatusTracker, update_seconds
from dsjob_runtime.launcher.suspects import Suspects, Verdict, root_causes
from dsjob_runtime.launcher.watch import Watch
from dsjob_runtime.launcher.workers import Interrupted, Workers
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import LauncherPlan

# A network file system may be slow to show a file that another machine created.
_VISIBILITY_SECONDS = 10


class _Faulty(Exception):
    """The ranks can't start, because of these failures or a fault that NVML has reported."""

    def __init__(self, found: list[Failure]) -> None:
        self.found = found


class Attempt:
    """One run of all ranks, from the storage check to the last process's exit."""

    def __init__(
        self,
        plan: LauncherPlan,
        limits: EditableLimits,
        registry: AgentRegistry,
        tracker: StatusTracker,
        mpiexec: Mpiexec | None,
        clock: Clock,
        needs_preflight: bool,
    ) -> None:
        self.started_at: float | None = None  # when the ranks were started
        self._clock = clock
        self._plan = plan
        self._limits = limits
        self._inbox = registry.inbox
        self._tracker = tracker
        self._mpiexec = mpiexec
        self._needs_preflight = needs_preflight
        self._workers = Workers(plan.workers, registry, tracker, clock)
        self._first_agent = self._workers.agents[plan.workers[0]]
        self._suspects = Suspects(tracker.history, self._workers.nodes, tracker.report.attempts)
        self._watch = Watch(plan, limits, self._workers, self._suspects, tracker, clock)
        self._sync = OutputSync(plan, self._workers, tracker)
        self._mpi_output: list[str] = []
        self._reaping = False

    async def run(self) -> Verdict | None:
        """Run the attempt and return the verdict on its failure, or None if every rank succeeded.

        Raises Interrupted on SIGTERM or a lost worker. In every case, no rank is left running.
        """
        found: list[Failure] | None = []
        try:
            found = await self._run_and_reap()
        finally:
            unsynced = await self._sync.finish(succeeded=found is None)
        if found is None:
            return Verdict(unsynced) if unsynced else None
        # A rank often notices a lost peer before the launcher does. That failure is not the rank's.
        if lost := self._workers.leaving | self._workers.disconnected:
            self._tracker.enter("restarting", f"Lost worker {min(lost)}")
            raise Interrupted
        return self._suspects.judge(root_causes(found, self._workers.gpu_faults))

    async def _run_and_reap(self) -> list[Failure] | None:
        workers = self._workers
        try:
            start = await self._prepare()
            await self._sync.begin()
            self.started_at = self._clock.now()
            self._start(start)
            if found := await self._watch.run():
                return found
            with contextlib.suppress(Interrupted, asyncio.TimeoutError):  # it still succeeded
                request = workers.request_all(lambda _: p.LookForOutput(), p.Looked)
                looked = await self._clock.wait_for(request, _VISIBILITY_SECONDS)
                self._tracker.report.saved_output = any(reply.found for reply in looked.values())
            return None
        except JobError as error:
            return [error.failure]
        except _Faulty as faulty:
            return faulty.found
        except Interrupted as interruption:
            self._tracker.enter("restarting", str(interruption))
            if not workers.disconnected:  # a checkpoint needs every rank
                await workers.broadcast(p.Stop(self._plan.grace_seconds))
            raise
        finally:
            self._reaping = True
            await workers.broadcast(p.Reap())

    def drop_leaving_agents(self) -> None:
        self._workers.drop_leaving()

    async def _prepare(self) -> p.Start:
        """Check the output directory and the workers, and return the Start message."""
        plan = self._plan
        number = self._tracker.report.attempts
        nonce = secrets.token_hex(8)
        count = len(plan.workers)
        survivors = sum(agent.hello.has_run for agent in self._workers.agents.values())
        prepared = await self._workers.request_all(
            lambda position: p.Prepare(
                plan.generation, number, f"{nonce}-{position}", survivors, is_first=position == 0
            ),
            p.Prepared,
        )
        for worker, reply in prepared.items():
            if reply.failure:
                raise JobError(reply.failure.reason, reply.failure.message, worker)

        timeout = _VISIBILITY_SECONDS if plan.needs_shared_output else 0
        lookups = await self._workers.request_all(
            lambda position: p.LookFor(f"{nonce}-{(position + 1) % count}", timeout), p.Looked
        )
        unshared = [position for position, reply in enumerate(lookups.values()) if not reply.found]
        if unshared and plan.needs_shared_output:
            worker, writer = plan.workers[unshared[0]], plan.workers[(unshared[0] + 1) % count]
            raise JobError(
                failures.STORAGE_NOT_SHARED,
                f"Worker {worker} does not see a file that worker "
                f"{writer} wrote in the output directory. All workers need "
                "the same directory: use a ReadWriteMany claim on a network file system.",
                worker,
            )
        await self._run_preflight({worker: reply.free_port for worker, reply in prepared.items()})
        return p.Start(
            generation=plan.generation,
            attempt=number,
            workers=count,
            first_workers=plan.first_workers,
            position=0,
            master_address=self._first_agent.hello.address,
            master_port=prepared[plan.workers[0]].free_port,
            shared_output=not unshared,
            by_mpi=self._mpiexec is not None,
            previous_step=self._tracker.previous_step,
            max_restarts=self._limits.current().retry.backoff_limit,
        )

    async def _run_preflight(self, ports: dict[int, int]) -> None:
        """Run the preflight check if it is due. Raises _Faulty if the attempt must not start."""
        if any(fault.fatal for _, fault in self._workers.gpu_faults):
            raise _Faulty([])
        if not (self._needs_preflight and (preflight := self._plan.preflight)):
            return
        self._tracker.enter(self._tracker.report.state, "Running the preflight check")
        began = time.monotonic()
        check = functools.partial(run_checks, self._workers, preflight, ports)
        outcome = await find_faulty_workers(self._workers.nodes, check)
        log_event(f"The preflight check took {time.monotonic() - began:.1f} s")
        slow = [failure for failure in outcome.failures if failure.symptom == failures.SLOWNESS]
        broken = [failure for failure in outcome.failures if failure not in slow]
        # Slow workers move one at a time. One that can't is better than none.
        if found := broken or list(islice(filter(None, map(self._suspects.count, slow)), 1)):
            raise _Faulty(found)
        for message in filter(None, [outcome.warning, *(failure.message for failure in slow)]):
            self._tracker.notice(Notice("PreflightWarning", message, warning=True))

    def _start(self, start: p.Start) -> None:
        plan = self._plan
        ranks = start.workers * plan.ranks_per_worker
        for position, worker in enumerate(plan.workers):
            # The job's progress is rank 0's, so its worker reports as often as in a small job.
            seconds = update_seconds(start.workers if position else 1)
            own_start = dataclasses.replace(start, position=position, update_seconds=seconds)
            self._workers.send(worker, own_start)
        if plan.per_worker:
            how = "started by the command"
        else:
            how = f"with {self._mpiexec.mpi}" if self._mpiexec else "without MPI"
        self._tracker.enter(
            "running",
            f"Attempt {start.attempt}: {ranks} rank(s) on {start.workers} worker(s), {how}",
        )
        if plan.per_worker:
            return
        if not self._mpiexec:
            message = "The image has no MPICH or Open MPI mpiexec, so the agents start the ranks."
            self._tracker.notice(Notice("NoMpi", message))
            return
        address = own_address(self._first_agent.channel.own_address)
        child = self._mpiexec.start(
            plan.workers, plan.ranks_per_worker, address, self._on_mpi_output
        )
        child.ended.add_done_callback(
            lambda ended: self._inbox.put(MpiexecEnded(ended.result(), "\n".join(self._mpi_output)))
        )

    def _on_mpi_output(self, lines: list[str]) -> None:
        self._mpi_output = [*self._mpi_output, *lines][-20:]
        if not self._reaping:  # during cleanup it only complains that its daemons were killed
            log_lines(*(f"[mpiexec] {line}" for line in lines))
