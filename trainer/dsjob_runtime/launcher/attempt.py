"""One attempt: check the workers, start the ranks, watch them, and clear up after them."""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure, JobError
from dsjob_runtime.host.container import own_address, say
from dsjob_runtime.launcher.hangs import Watchdog
from dsjob_runtime.launcher.journal import Journal
from dsjob_runtime.launcher.members import (
    Happening,
    Left,
    Member,
    Members,
    MpiexecEnded,
    Terminate,
    Tick,
)
from dsjob_runtime.launcher.mpi import Mpiexec
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import LauncherPlan

T = TypeVar("T")

# Network file systems may show another machine's new file late.
_VISIBILITY_SECONDS = 10
# We may hear of mpiexec's end, or of a peer's, before that of the rank which caused it.
_ABORT_SECONDS = 2
_STACKS_SECONDS = 5
_REAP_SECONDS = 60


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
        self._crew = [members.present[worker] for worker in plan.workers]
        self._connected = set(self._crew)
        self._leaving: set[Member] = set()
        self._mpi_output: list[str] = []
        self._reaping = False
        ranks = range(len(plan.workers) * plan.ranks_per_worker)
        self._workers = {rank: plan.workers[rank // plan.ranks_per_worker] for rank in ranks}
        self._watchdog = Watchdog(plan.hang_seconds, set(ranks))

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
            self._reaping = True
            await self._tell_all(p.Reap())
            for member in self._leaving:
                self._members.drop(member)

    async def _prepare(self) -> p.Start:
        plan, number = self._plan, self._journal.report.attempts
        nonce, count = secrets.token_hex(8), len(plan.workers)
        prepared = await self._ask(
            lambda place: p.Prepare(plan.generation, number, f"{nonce}-{place}"), p.Prepared
        )
        for worker, answer in zip(plan.workers, prepared, strict=True):
            if answer.failure:
                raise JobError(answer.failure.reason, answer.failure.message, worker)

        patience = _VISIBILITY_SECONDS if plan.needs_shared_output else 0
        looked = await self._ask(
            lambda place: p.LookFor(f"{nonce}-{(place + 1) % count}", patience), p.Looked
        )
        blind = [place for place, answer in enumerate(looked) if not answer.found]
        if blind and plan.needs_shared_output:
            worker, writer = plan.workers[blind[0]], plan.workers[(blind[0] + 1) % count]
            raise JobError(
                failures.STORAGE_NOT_SHARED,
                f"Worker {worker} does not see a file that worker "
                f"{writer} wrote in the output folder. All workers need "
                "the same folder: use a ReadWriteMany claim on a network file system.",
                worker,
            )
        return p.Start(
            generation=plan.generation,
            attempt=number,
            workers=count,
            first_workers=plan.first_workers,
            position=0,
            master_address=self._crew[0].hello.address,
            master_port=prepared[0].free_port,
            shared_output=not blind,
            by_mpi=self._mpiexec is not None,
        )

    def _start(self, start: p.Start) -> None:
        plan, ranks = self._plan, len(self._workers)
        for position, member in enumerate(self._crew):
            member.channel.send(dataclasses.replace(start, position=position))
        how = f"with {self._mpiexec.mpi}" if self._mpiexec else "without MPI"
        how = "started by the command" if plan.per_worker else how
        self._journal.enter(
            "running",
            f"Attempt {start.attempt}: {ranks} rank(s) on {start.workers} worker(s), {how}",
        )
        if plan.per_worker:
            return
        if not self._mpiexec:
            message = "The image has no MPICH or Open MPI mpiexec, so the agents start the ranks."
            self._journal.notice(Notice("NoMpi", message))
            return
        address = own_address(self._crew[0].channel.own_address)
        child = self._mpiexec.start(plan.workers, plan.ranks_per_worker, address, self._hear_mpi)
        child.ended.add_done_callback(
            lambda ended: self._members.inbox.put_nowait((None, MpiexecEnded(ended.result())))
        )

    async def _watch(self) -> Failure | None:
        """Exit codes come from the agents: mpiexec often gives that of a rank which it killed."""
        watchdog = self._watchdog
        suspect: Failure | None = None  # until a rank's own fault says more
        deadline: float | None = None
        all_succeeded = True
        while watchdog.running:
            try:
                sender, news = await asyncio.wait_for(
                    self._next(), deadline and deadline - time.monotonic()
                )
            except asyncio.TimeoutError:
                return suspect
            if isinstance(news, p.RankEnded):
                if news.failure and not news.failure.secondary:
                    return news.failure
                all_succeeded &= not news.failure
                watchdog.forget(news.rank)
            if isinstance(news, p.Pulse):
                watchdog.hear(news)
            if isinstance(news, Tick):
                self._journal.sample()  # which also looks for a slow rank
                if watchdog.tick():
                    return watchdog.blame(await self._stacks(), self._workers)
            if isinstance(news, p.DaemonEnded) and sender and self._mpiexec:
                self._mpiexec.hang_up(sender.hello.worker)
            if not suspect and (suspect := self._suspect(news)):
                deadline = time.monotonic() + _ABORT_SECONDS
        return None if all_succeeded else suspect

    async def _stacks(self) -> dict[int, p.Stack]:
        stacks: dict[int, p.Stack] = {}

        async def collect() -> None:
            while self._watchdog.running - stacks.keys():
                if isinstance(news := (await self._next())[1], p.Stacks):
                    stacks.update((stack.rank, stack) for stack in news.stacks)

        for member in self._crew:
            member.channel.send(p.DumpStacks())
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(collect(), _STACKS_SECONDS)
        return stacks

    def _suspect(self, news: Happening) -> Failure | None:
        if isinstance(news, p.DaemonEnded | p.RankEnded):
            return news.failure
        if not isinstance(news, MpiexecEnded):
            return None
        message = f"mpiexec {failures.describe_exit(news.status)} before the ranks ended"
        return Failure(failures.LAUNCH_ERROR, message, log_tail="\n".join(self._mpi_output))

    def _hear_mpi(self, lines: list[str]) -> None:
        self._mpi_output = [*self._mpi_output, *lines][-20:]
        if not self._reaping:  # then it only complains of our killing its daemons
            say(*(f"[mpiexec] {line}" for line in lines))

    async def _ask(self, question: Callable[[int], p.ToAgent], kind: type[T]) -> list[T]:
        for place, member in enumerate(self._crew):
            member.channel.send(question(place))
        answers: dict[Member | None, T] = {}
        while len(answers) < len(self._crew):
            sender, news = await self._next()
            if isinstance(news, kind):
                answers[sender] = news
        return [answers[member] for member in self._crew]

    async def _tell_all(self, order: p.Stop | p.Reap) -> None:
        busy, report = set(self._connected), self._journal.report
        patience = time.monotonic() + _REAP_SECONDS
        for member in busy:
            member.channel.send(order)
        while busy := busy & self._connected:
            with contextlib.suppress(Interrupted):
                sender, news = await self._next()
                if sender and isinstance(news, p.Done):
                    busy.discard(sender)
            # The kernel can't kill a process that is stuck in a driver.
            if isinstance(order, p.Reap) and time.monotonic() > patience:
                report.stuck_workers = sorted(member.hello.worker for member in busy)
                if busy and report.state != "restarting":
                    self._journal.enter("restarting", f"Worker {report.stuck_workers[0]} is stuck")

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
