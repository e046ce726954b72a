"""Watch the running ranks of an attempt, until they end or something is wrong."""

import asyncio
import contextlib
import dataclasses

from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.launcher.agents import Event, MpiexecEnded, Tick
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.hangs import Watchdog
from dsjob_runtime.launcher.limits import EditableLimits
from dsjob_runtime.launcher.status import StatusTracker, update_seconds
from dsjob_runtime.launcher.suspects import Suspects
from dsjob_runtime.launcher.workers import Workers
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import LauncherPlan, Limits

# The exit of mpiexec or of a victim may be reported before that of the rank which caused it.
_ROOT_CAUSE_SECONDS = 2
_STACKS_SECONDS = 5


class Watch:
    """Follows the ranks' exits, heartbeats and steps."""

    def __init__(
        self,
        plan: LauncherPlan,
        limits: EditableLimits,
        workers: Workers,
        suspects: Suspects,
        tracker: StatusTracker,
        clock: Clock,
    ) -> None:
        self._plan = plan
        self._limits = limits
        self._workers = workers
        self._suspects = suspects
        self._tracker = tracker
        self._clock = clock
        ranks = range(len(plan.workers) * plan.ranks_per_worker)
        self._worker_by_rank = {rank: plan.workers[rank // plan.ranks_per_worker] for rank in ranks}
        self._watchdog = Watchdog(plan.hang_seconds, set(ranks))
        self._watchdog.delay = int(update_seconds(len(plan.workers)))
        self._seconds = 0  # in ticks
        self._furthest_step = tracker.history.furthest_step
        self._progressed_at: int | None = None
        self._judged_stragglers: set[int] = set()

    async def run(self) -> list[Failure]:
        """Return the failures in the order of their arrival, or none if every rank succeeded.

        Exit codes come from the agents, since mpiexec often reports that of a rank which it killed.
        """
        found: list[Failure] = []
        deadline: float | None = None
        all_succeeded = True
        while self._watchdog.running:
            timeout = None if deadline is None else deadline - self._clock.now()
            try:
                _, event = await self._clock.wait_for(self._workers.next_event(), timeout)
            except asyncio.TimeoutError:
                return found
            if isinstance(event, p.GpuFault) and event.fatal:
                return [*found, Failure(failures.HARDWARE_FAULT, event.message, secondary=True)]
            if failure := await self._check_health(event):
                return [*found, failure]
            if isinstance(event, p.RankEnded):
                all_succeeded &= not event.failure
                self._watchdog.forget(event.rank)
            if failure := _exit_failure(event):
                found.append(failure)
                if not (failure.secondary or failure.symptom):
                    return found
                deadline = deadline or self._clock.now() + _ROOT_CAUSE_SECONDS
        return [] if all_succeeded else found

    async def _check_health(self, event: Event) -> Failure | None:
        """Return the failure of ranks that still run, but must not go on."""
        if isinstance(event, p.Updates):
            for pulse in event.pulses:
                self._watchdog.on_pulse(pulse)
        elif isinstance(event, p.RankMiscalculated):
            what = f"computed wrong values in step {event.step}"
            return self._count(event.rank, failures.MISCALCULATION, what)
        elif isinstance(event, Tick):
            self._seconds += 1
            limits = self._limits.current()
            self._tracker.sample()
            self._count_progress(limits)
            return await self._find_hang(limits) or await self._replace_straggler()
        return None

    def _count_progress(self, limits: Limits) -> None:
        """Clear the count of retries after enough time in steps that the job had not reached."""
        history, report = self._tracker.history, self._tracker.report
        if history.furthest_step <= self._furthest_step:
            return
        if report.retries_spent:
            history.progress_seconds += self._seconds - (self._progressed_at or self._seconds)
        self._furthest_step, self._progressed_at = history.furthest_step, self._seconds
        history.moves = []
        if 0 < limits.backoff_reset_seconds <= history.progress_seconds:
            message = (
                f"After {history.progress_seconds} s of progress, the {report.retries_spent} "
                "earlier retries no longer count against backoffLimit"
            )
            self._tracker.notice(Notice("BackoffReset", message))
            report.retries_spent = history.progress_seconds = 0

    async def _find_hang(self, limits: Limits) -> Failure | None:
        self._watchdog.timeout = limits.hang_seconds
        deadline = 0 if self._tracker.has_stepped else limits.first_step_seconds
        is_late = 0 < deadline < self._seconds
        if not (self._watchdog.tick() or is_late):
            return None
        stacks = await self._collect_stacks()
        return self._watchdog.blame(stacks, self._worker_by_rank, deadline if is_late else 0)

    async def _collect_stacks(self) -> dict[int, p.Stack]:
        stacks: dict[int, p.Stack] = {}
        awaited = {self._worker_by_rank[rank] for rank in self._watchdog.running}

        async def collect() -> None:
            while awaited:
                worker, event = await self._workers.next_event()
                if worker is not None and isinstance(event, p.Stacks):
                    stacks.update((stack.rank, stack) for stack in event.stacks)
                    awaited.discard(worker)

        for worker in self._workers.agents:
            self._workers.send(worker, p.DumpStacks())
        with contextlib.suppress(asyncio.TimeoutError):
            await self._clock.wait_for(collect(), _STACKS_SECONDS)
        return stacks

    async def _replace_straggler(self) -> Failure | None:
        if not (self._plan.replace_slow_workers and self._tracker.straggler):
            return None
        rank, ratio = self._tracker.straggler
        if rank in self._judged_stragglers:
            return None
        self._judged_stragglers.add(rank)
        what = f"takes {ratio:.1f} times as long as its peers"
        if failure := self._count(rank, failures.SLOWNESS, what):
            await self._workers.broadcast(p.Stop(self._plan.grace_seconds))  # its values are sound
        return failure

    def _count(self, rank: int, symptom: str, what: str) -> Failure | None:
        worker = self._worker_by_rank[rank]
        message = f"Rank {rank} on worker {worker} {what}"
        failure = Failure(failures.HARDWARE_FAULT, message, worker, rank, symptom=symptom)
        return self._suspects.count(failure)


def _exit_failure(event: Event) -> Failure | None:
    """Return the failure of a rank's exit, or as a secondary one that of MPI's programs."""
    if isinstance(event, p.RankEnded):
        return event.failure
    if isinstance(event, p.DaemonEnded):
        return event.failure and dataclasses.replace(event.failure, secondary=True)
    if isinstance(event, MpiexecEnded):
        message = f"mpiexec {failures.describe_exit(event.status)} before the ranks ended"
        return Failure(failures.LAUNCH_ERROR, message, log_tail=event.log_tail, secondary=True)
    return None
