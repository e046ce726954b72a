"""The launcher's main loop: run attempts until one succeeds or the retry policy gives up."""

import asyncio
import contextlib
import dataclasses
import heapq
import signal
from pathlib import Path

from dsjob_runtime.failures import CONNECTION_LOST, HANG, STORAGE_FULL, Failure
from dsjob_runtime.host.container import capture_log, init_container
from dsjob_runtime.host.http import serve_pages
from dsjob_runtime.host.processes import Children
from dsjob_runtime.launcher.agents import AgentRegistry, Terminate
from dsjob_runtime.launcher.attempt import Attempt
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.limits import EditableLimits
from dsjob_runtime.launcher.log_forwarder import LogForwarder
from dsjob_runtime.launcher.mpi import Mpiexec, find_mpi
from dsjob_runtime.launcher.status import StatusTracker
from dsjob_runtime.launcher.suspects import Verdict
from dsjob_runtime.launcher.workers import Interrupted
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.retry import backoff_seconds
from dsjob_runtime.wire import exits
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Append, Dismiss, MeanLoss, RunDaemon
from dsjob_runtime.wire.report import Move

_HEALTHY_SECONDS = 60  # an attempt that lasts this long counts as progress
_OPERATOR_SECONDS = 300  # if it has not replaced a worker by then, the ranks try again in place


class Launcher:
    """Runs one generation of a job."""

    def __init__(self, plan: LauncherPlan, clock: Clock) -> None:
        self._clock = clock
        self._plan = plan
        self._limits = EditableLimits(plan)
        self._registry = AgentRegistry(plan, clock)
        self._tracker = StatusTracker(plan, self._send_to_first_worker)
        self._children = Children()
        self._terminating = asyncio.Event()
        self._preflight_due = False  # it stays due until an attempt has started its ranks
        capture_log(plan.generation, LogForwarder(self._registry).append)

    async def run(self) -> int:
        """Run the job to its end, write the final report, and return the launcher's exit code."""
        plan = self._plan
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminate)
        await serve_pages(plan.listen_host, plan.report_port, {"/report": self._tracker.page})
        await self._registry.listen()
        mpiexec = None
        if not plan.per_worker and (mpi := await find_mpi(self._children)):
            mpiexec = Mpiexec(mpi, self._children, plan.scratch, self._run_on_worker)

        code = await self._run_attempts(mpiexec)
        Path(plan.last_report_path).write_text(self._tracker.current().to_truncated_json())
        # Dismissed workers exit on their own, which frees their GPUs even if the operator is down.
        channels = [agent.channel for agent in self._registry.present.values()]
        if code != exits.INTERRUPTED:
            for channel in channels:
                channel.send(Dismiss(code == exits.SUCCEEDED))
        await asyncio.gather(*(channel.flush_and_close() for channel in channels))
        return code

    async def _run_attempts(self, mpiexec: Mpiexec | None) -> int:
        tracker = self._tracker
        report, history = tracker.report, tracker.history
        tracker.enter("starting", f"Waiting for {len(self._plan.workers)} worker(s)")
        failures_in_a_row = repeats = 0
        restart_reason = None
        while await self._wait_for_workers():
            attempt = self._begin_attempt(mpiexec, restart_reason)
            furthest = history.furthest_step
            try:
                verdict = await attempt.run()
            except Interrupted:
                # If a pod is lost, the operator knows why, and it will replace this launcher.
                tracker.end_attempt("Interrupted", report.message)
                if not self._terminating.is_set():  # else they store this launcher's last lines
                    attempt.drop_leaving_agents()
                restart_reason = CONNECTION_LOST
                continue
            finally:
                self._preflight_due &= attempt.started_at is None
                await self._children.kill_all()
            if not verdict:
                tracker.enter("succeeded", "Every rank succeeded")
                tracker.end_attempt("Succeeded", report.message)
                return exits.SUCCEEDED
            failure = verdict.failure
            restart_reason = failure.reason
            tracker.end_attempt(failure.reason, failure.message)
            progressed = history.furthest_step > furthest
            if not history.furthest_step and attempt.started_at is not None:
                seconds = self._clock.now() - attempt.started_at  # a script may report no steps
                progressed = seconds > _HEALTHY_SECONDS and failure.reason != HANG
            self._preflight_due |= bool(failure.symptom)
            same_failure = report.failure and _signature(report.failure) == _signature(failure)
            repeats = repeats + 1 if same_failure and not progressed else 1
            if not self._may_retry(verdict, repeats):
                return exits.JOB_FAILED
            if progressed and not report.replacement:
                history.moves = []
            failures_in_a_row = 1 if progressed or failure.mended else failures_in_a_row + 1
            await self._pause(backoff_seconds(failures_in_a_row))
        tracker.enter("interrupted", "Stopped before the job ended")
        return exits.INTERRUPTED

    def _begin_attempt(self, mpiexec: Mpiexec | None, restart_reason: str | None) -> Attempt:
        plan, report = self._plan, self._tracker.report
        present = self._registry.present
        last_attempts = [agent.hello.last_attempt for agent in present.values()]
        self._tracker.begin_attempt(max(report.attempts, *last_attempts) + 1, restart_reason)
        if restart_reason is None:
            self._preflight_due = not all(present[worker].hello.has_run for worker in plan.workers)
        return Attempt(
            plan,
            self._limits,
            self._registry,
            self._tracker,
            mpiexec,
            self._clock,
            needs_preflight=self._preflight_due,
        )

    def _may_retry(self, verdict: Verdict, repeats: int) -> bool:
        """Apply the retry policy, record its decision, and return whether to retry."""
        tracker, failure = self._tracker, verdict.failure
        report = tracker.report
        if failure.reason == STORAGE_FULL and report.failure and not failure.log_tail:
            # The rank that filled the disk did not say so, and the next attempt has found out.
            failure = dataclasses.replace(failure, log_tail=report.failure.log_tail)
        decision = self._limits.current().retry.decide(
            failure, report.retries_spent, repeats, can_replace=bool(verdict.replacement)
        )
        if decision.retries_spent > report.retries_spent:
            tracker.history.progress_seconds = 0
        report.failure, report.retries_spent = decision.failure, decision.retries_spent
        if not decision.retry:
            tracker.enter("failed", decision.failure.message)
            return False
        message = f"Attempt {report.attempts} failed: {failure.message}"
        tracker.notice(Notice(failure.reason, message, warning=True))
        if decision.replace:
            report.replacement = verdict.replacement
            tracker.history.moves.append(Move(report.attempts, failure.symptom))
            tracker.enter("restarting", "Waiting for the operator to replace the faulty workers")
        else:
            tracker.enter("restarting", "Restarting the ranks in place")
        return True

    async def _pause(self, backoff: int) -> None:
        """Wait before the next attempt. To replace a worker, the operator ends this launcher."""
        report = self._tracker.report
        with contextlib.suppress(asyncio.TimeoutError):
            seconds = _OPERATOR_SECONDS if report.replacement else backoff
            await asyncio.wait_for(self._terminating.wait(), seconds)
        if report.replacement and not self._terminating.is_set():
            report.replacement = None
            self._tracker.history.moves.pop()

    async def _wait_for_workers(self) -> bool:
        """Wait until all workers are connected and stale events are drained. False on SIGTERM."""
        inbox, missing = self._registry.inbox, self._registry.missing
        while not self._terminating.is_set():
            await asyncio.sleep(0)  # the exit of a killed mpiexec is queued by a callback
            if not (missing or len(inbox)):
                return True
            if not len(inbox):
                listed = ", ".join(map(str, heapq.nsmallest(8, missing)))
                more = ", ..." if len(missing) > 8 else ""
                self._tracker.report.message = f"Waiting for worker(s) {listed}{more} to connect"
            await inbox.get()
        return False

    def _send_to_first_worker(self, message: Append | MeanLoss) -> None:
        present = self._registry.present
        if agent := present.get(self._plan.workers[0]) or (present and present[min(present)]):
            agent.channel.send(message)

    def _run_on_worker(self, worker: int, command: str) -> None:
        if agent := self._registry.present.get(worker):
            agent.channel.send(RunDaemon(command))

    def _terminate(self) -> None:
        self._terminating.set()
        self._registry.inbox.put(Terminate())


def _signature(failure: Failure) -> tuple[str, int | None, bool]:
    return failure.reason, failure.exit_code, failure.mended


def main(clock: Clock | None = None) -> int:
    async def run() -> int:
        return await Launcher(init_container(LauncherPlan), clock or Clock()).run()

    return asyncio.run(run())
