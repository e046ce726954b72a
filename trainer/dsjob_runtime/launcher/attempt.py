"""One attempt: check the workers, start the ranks, watch them, and clear up after them."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from dsjob_runtime import failures
from dsjob_runtime import protocol as p
from dsjob_runtime.failures import Failure, JobError
from dsjob_runtime.host import own_address, say
from dsjob_runtime.launcher.journal import Journal
from dsjob_runtime.launcher.members import Happening, Left, Member, Members, MpiexecEnded, Terminate
from dsjob_runtime.launcher.mpi import Mpiexec
from dsjob_runtime.plan import LauncherPlan
from dsjob_runtime.records import Notice

T = TypeVar("T")

# Network file systems may show another machine's new file late.
_VISIBILITY_SECONDS = 10
# A rank that calls MPI_Abort may end mpiexec before itself, and its own exit says more.
_ABORT_SECONDS = 2


class Interrupted(Exception):
    """The attempt ends through no fault of the ranks."""


class Attempt:
    def __init__(
        self, plan: LauncherPlan, members: Members, journal: Journal, mpiexec: Mpiexec | None
    ) -> None:
        self._plan = plan
        self._members = members
        self._journal = journal
        self._mpiexec = mpiexec
        self._crew = [members.present[worker] for worker in range(plan.workers)]
        self._connected = set(self._crew)
        self._leaving: set[Member] = set()
        self._mpi_output: list[str] = []

    async def run(self) -> Failure | None:
        """None if every rank succeeded. However it ends, no rank is left."""
        failure = await self._run_and_reap()
        # A rank often learns of a lost peer before we do, and fails of it through no fault.
        if failure and (lost := self._leaving | (set(self._crew) - self._connected)):
            self._journal.enter("restarting", f"Lost worker {lost.pop().hello.worker}")
            raise Interrupted
        return failure

    async def _run_and_reap(self) -> Failure | None:
        try:
            self._start(await self._prepare())
            return await self._watch()
        except JobError as error:
            return error.failure
        except Interrupted as interruption:
            self._journal.enter("restarting", str(interruption))
            if self._connected == set(self._crew):  # else they can't agree on a checkpoint
                await self._tell_all(p.Stop(self._plan.grace_seconds))
            raise
        finally:
            await self._tell_all(p.Reap())
            for member in self._leaving:
                self._members.drop(member)

    async def _prepare(self) -> p.Start:
        plan, number = self._plan, self._journal.report.attempts
        nonce = secrets.token_hex(8)
        prepared = await self._ask(
            lambda worker: p.Prepare(plan.generation, number, f"{nonce}-{worker}"), p.Prepared
        )
        for worker, answer in enumerate(prepared):
            if answer.failure:
                raise JobError(answer.failure.reason, answer.failure.message, worker)

        patience = _VISIBILITY_SECONDS if plan.needs_shared_output else 0
        looked = await self._ask(
            lambda worker: p.LookFor(f"{nonce}-{(worker + 1) % plan.workers}", patience), p.Looked
        )
        blind = [worker for worker, answer in enumerate(looked) if not answer.found]
        if blind and plan.needs_shared_output:
            raise JobError(
                failures.STORAGE_NOT_SHARED,
                f"Worker {blind[0]} does not see a file that worker "
                f"{(blind[0] + 1) % plan.workers} wrote in the output folder. All workers need "
                "the same folder: use a ReadWriteMany claim on a network file system.",
                blind[0],
            )
        return p.Start(
            attempt=number,
            workers=plan.workers,
            ranks_per_worker=plan.ranks_per_worker,
            master_address=self._crew[0].hello.address,
            master_port=prepared[0].free_port,
            shared_output=not blind,
            by_mpi=self._mpiexec is not None,
        )

    def _start(self, start: p.Start) -> None:
        for member in self._crew:
            member.channel.send(start)
        ranks = start.workers * start.ranks_per_worker
        how = f"with {self._mpiexec.mpi}" if self._mpiexec else "without MPI"
        self._journal.enter(
            "running",
            f"Attempt {start.attempt}: {ranks} rank(s) on {start.workers} worker(s), {how}",
        )
        if not self._mpiexec:
            message = "The image has no MPICH or Open MPI mpiexec, so the agents start the ranks."
            self._journal.notice(Notice("NoMpi", message))
            return
        address = own_address(self._crew[0].channel.own_address)
        child = self._mpiexec.start(start.workers, start.ranks_per_worker, address, self._hear_mpi)
        child.ended.add_done_callback(
            lambda ended: self._members.inbox.put_nowait((None, MpiexecEnded(ended.result())))
        )

    async def _watch(self) -> Failure | None:
        """Exit codes come from the agents: mpiexec often gives that of a rank which it killed."""
        running = self._plan.workers * self._plan.ranks_per_worker
        mpi_failure: Failure | None = None
        deadline: float | None = None
        while running:
            try:
                sender, news = await asyncio.wait_for(
                    self._next(), deadline and deadline - time.monotonic()
                )
            except asyncio.TimeoutError:
                return mpi_failure
            if isinstance(news, p.RankEnded):
                if news.failure:
                    return news.failure
                running -= 1
            if isinstance(news, p.DaemonEnded) and sender and self._mpiexec:
                self._mpiexec.hang_up(sender.hello.worker)
            if not mpi_failure and (mpi_failure := self._blame_mpi(news)):
                deadline = time.monotonic() + _ABORT_SECONDS
        return None

    def _blame_mpi(self, news: Happening) -> Failure | None:
        if isinstance(news, p.DaemonEnded):
            return news.failure
        if not isinstance(news, MpiexecEnded):
            return None
        message = f"mpiexec {failures.describe_exit(news.status)} before the ranks ended"
        return Failure(failures.LAUNCH_ERROR, message, log_tail="\n".join(self._mpi_output))

    def _hear_mpi(self, lines: list[str]) -> None:
        self._mpi_output = [*self._mpi_output, *lines][-20:]
        say(*(f"[mpiexec] {line}" for line in lines))

    async def _ask(self, question: Callable[[int], p.ToAgent], kind: type[T]) -> list[T]:
        for worker, member in enumerate(self._crew):
            member.channel.send(question(worker))
        answers: dict[Member | None, T] = {}
        while len(answers) < len(self._crew):
            sender, news = await self._next()
            if isinstance(news, kind):
                answers[sender] = news
        return [answers[member] for member in self._crew]

    async def _tell_all(self, order: p.Stop | p.Reap) -> None:
        busy = set(self._connected)
        for member in busy:
            member.channel.send(order)
        while busy := busy & self._connected:
            with contextlib.suppress(Interrupted):
                sender, news = await self._next()
                if sender and isinstance(news, p.Done):
                    busy.discard(sender)

    async def _next(self) -> tuple[Member | None, Happening]:
        sender, news = await self._members.inbox.get()
        if isinstance(news, Terminate):
            raise Interrupted("Stopping on request")
        if sender and sender not in self._connected:
            return None, Left()  # it has redialled, and waits for the next attempt
        if isinstance(news, p.Output | p.Stepped | p.Noted):
            self._journal.hear(news)
        elif sender and isinstance(news, p.Leaving):
            self._leaving.add(sender)
            raise Interrupted(f"Worker {sender.hello.worker} is being shut down")
        elif sender and isinstance(news, Left):
            self._connected.remove(sender)
            raise Interrupted(f"Lost the connection to worker {sender.hello.worker}")
        return sender, news
