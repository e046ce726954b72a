"""The launcher's main loop: run attempts until one succeeds or the retry policy gives up."""

import asyncio
import contextlib
import signal
from pathlib import Path
from typing import Any

from dsjob_runtime.failures import CONNECTION_LOST, HANG, Failure
from dsjob_runtime.host.container import capture_log, init_container
from dsjob_runtime.host.http import serve_pages
from dsjob_runtime.host.processes import Children
from dsjob_runtime.launcher.agents import AgentRegistry, Terminate
from dsjob_runtime.launcher.attempt import Attempt, Interrupted
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.log_forwarder import LogForwarder
from dsjob_runtime.launcher.mpi import Mpiexec, find_mpi
from dsjob_runtime.launcher.output_sync import OutputSync
from dsjob_runtime.launcher.run_log import RunLog
from dsjob_runtime.launcher.status import StatusTracker
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.retry import backoff_seconds
from dsjob_runtime.wire import exits
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Append, Dismiss, RunDaemon

_HEALTHY_SECONDS = 60  # an attempt that lasts this long counts as progress


class Launcher:
    """Runs one generation of a job."""

    def __init__(self, plan: LauncherPlan, clock: Clock) -> None:
        self._clock = clock
        self._plan = plan
        self._registry = AgentRegistry(plan, clock)
        self._tracker = StatusTracker(plan, RunLog(self._write_run_log))
        self._children = Children()
        self._terminating = asyncio.Event()
        capture_log(plan.generation, LogForwarder(self._registry).append)

    async def run(self) -> int:
        """Run the job to its end, write the final report, and return the launcher's exit code."""
        plan = self._plan
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminate)
        await serve_pages(plan.listen_host, plan.report_port, {"/report": self._tracker.page})
        await self._registry.listen()
        mpiexec = None
        if not plan.per_worker and (mpi := await find_mpi(self._children)):
            mpiexec = Mpiexec(mpi, self._children, plan.scratch)
            await mpiexec.listen(self._run_on_worker)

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
        report = tracker.report
        tracker.enter("starting", f"Waiting for {len(self._plan.workers)} worker(s)")
        failures_in_a_row = repeats = 0
        restart_reason = None
        while await self._wait_for_workers():
            known_attempts = [agent.hello.last_attempt for agent in self._registry.present.values()]
            tracker.begin_attempt(max(report.attempts, *known_attempts) + 1, restart_reason)
            started = self._clock.now()
            furthest = tracker.furthest_step
            attempt = Attempt(self._plan, self._registry, tracker, mpiexec, self._clock)
            try:
                sync = OutputSync(self._plan, self._registry, tracker)
                failure = await sync.around(attempt.run, self._terminating)
            except Interrupted:
                # If a pod is lost, the operator knows why, and it will replace this launcher.
                tracker.end_attempt("Interrupted", report.message)
                if not self._terminating.is_set():  # else they store this launcher's last lines
                    attempt.drop_leaving_agents()
                restart_reason = CONNECTION_LOST
                continue
            finally:
                await self._children.kill_all()
            if not failure:
                tracker.enter("succeeded", "Every rank succeeded")
                tracker.end_attempt("Succeeded", report.message)
                return exits.SUCCEEDED
            restart_reason = failure.reason
            tracker.end_attempt(failure.reason, failure.message)
            progressed = tracker.furthest_step > furthest
            if not tracker.furthest_step:  # it may be a script that reports no steps
                progressed = (
                    self._clock.now() - started > _HEALTHY_SECONDS and failure.reason != HANG
                )
            same_failure = report.failure and _signature(report.failure) == _signature(failure)
            repeats = repeats + 1 if same_failure and not progressed else 1
            if not self._may_retry(failure, repeats):
                return exits.JOB_FAILED
            failures_in_a_row = 1 if progressed or failure.mended else failures_in_a_row + 1
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._terminating.wait(), backoff_seconds(failures_in_a_row))
        tracker.enter("interrupted", "Stopped before the job ended")
        return exits.INTERRUPTED

    def _may_retry(self, failure: Failure, repeats: int) -> bool:
        """Apply the retry policy, record its decision, and return whether to retry."""
        report = self._tracker.report
        decision = self._plan.retry.decide(failure, report.retries_spent, repeats)
        report.failure, report.retries_spent = decision.failure, decision.retries_spent
        if decision.retry:
            message = f"Attempt {report.attempts} failed: {failure.message}"
            self._tracker.notice(Notice(failure.reason, message, warning=True))
            self._tracker.enter("restarting", "Restarting the ranks in place")
        else:
            self._tracker.enter("failed", decision.failure.message)
        return decision.retry

    async def _wait_for_workers(self) -> bool:
        """Wait until all workers are connected and stale events are drained. False on SIGTERM."""
        inbox = self._registry.inbox
        while not self._terminating.is_set():
            await asyncio.sleep(0)  # the exit of a killed mpiexec is queued by a callback
            if missing := self._registry.missing():
                listed = ", ".join(map(str, missing[:8])) + (", ..." if missing[8:] else "")
                self._tracker.report.message = f"Waiting for worker(s) {listed} to connect"
            elif inbox.empty():
                return True
            await inbox.get()
        return False

    def _write_run_log(self, line: dict[str, Any]) -> None:
        if present := self._registry.present:
            present[min(present)].channel.send(Append(line))

    def _run_on_worker(self, worker: int, command: str) -> None:
        if agent := self._registry.present.get(worker):
            agent.channel.send(RunDaemon(command))

    def _terminate(self) -> None:
        self._terminating.set()
        self._registry.inbox.put_nowait((None, Terminate()))


def _signature(failure: Failure) -> tuple[str, int | None, bool]:
    return failure.reason, failure.exit_code, failure.mended


def main(clock: Clock | None = None) -> int:
    async def run() -> int:
        return await Launcher(init_container(LauncherPlan), clock or Clock()).run()

    return asyncio.run(run())
