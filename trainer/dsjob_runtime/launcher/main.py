"""The launcher's life: attempt after attempt, until one succeeds or the policy says no more."""

import asyncio
import contextlib
import signal
import time
from pathlib import Path
from typing import Any

from dsjob_runtime.failures import CONNECTION_LOST, HANG, Failure
from dsjob_runtime.host.container import settle_in
from dsjob_runtime.host.http import serve_pages
from dsjob_runtime.host.processes import Children
from dsjob_runtime.launcher.attempt import Attempt, Interrupted
from dsjob_runtime.launcher.chronicle import Chronicle
from dsjob_runtime.launcher.journal import Journal
from dsjob_runtime.launcher.members import Members, Terminate
from dsjob_runtime.launcher.mpi import Mpiexec, find_mpi
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.retry import pause_after
from dsjob_runtime.wire import exits
from dsjob_runtime.wire.plan import LauncherPlan
from dsjob_runtime.wire.protocol import Append, Dismiss, RunDaemon

_HEALTHY_SECONDS = 60  # so long an attempt counts as progress


class Launcher:
    def __init__(self, plan: LauncherPlan) -> None:
        self._plan = plan
        self._members = Members(plan)
        self._journal = Journal(plan, Chronicle(self._append))
        self._children = Children()
        self._terminating = asyncio.Event()

    async def run(self) -> int:
        plan = self._plan
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._terminate)
        await serve_pages(plan.listen_host, plan.report_port, {"/report": self._journal.page})
        await self._members.listen()
        mpiexec = None
        if not plan.per_worker and (mpi := await find_mpi(self._children)):
            mpiexec = Mpiexec(mpi, self._children, plan.scratch)
            await mpiexec.listen(self._run_on_worker)

        code = await self._attempts(mpiexec)
        Path(plan.last_report_path).write_text(self._journal.current().abridged())
        # Dismissed workers end by themselves, so their GPUs are free even with the operator down.
        channels = [member.channel for member in self._members.present.values()]
        if code != exits.INTERRUPTED:
            for channel in channels:
                channel.send(Dismiss(code == exits.SUCCEEDED))
        await asyncio.gather(*(channel.flush_and_close() for channel in channels))
        return code

    async def _attempts(self, mpiexec: Mpiexec | None) -> int:
        journal, report = self._journal, self._journal.report
        journal.enter("starting", f"Waiting for {len(self._plan.workers)} worker(s)")
        failures_in_a_row = repeats = 0
        restart_reason = None
        while await self._gather():
            seen = [member.hello.last_attempt for member in self._members.present.values()]
            journal.begin_attempt(max(report.attempts, *seen) + 1, restart_reason)
            began, furthest = time.monotonic(), journal.furthest_step
            try:
                failure = await Attempt(self._plan, self._members, journal, mpiexec).run()
            except Interrupted:
                # If a pod is lost, the operator knows why, and it will replace this launcher.
                journal.end_attempt("Interrupted", report.message)
                restart_reason = CONNECTION_LOST
                continue
            finally:
                await self._children.kill_all()
            if not failure:
                journal.enter("succeeded", "Every rank succeeded")
                journal.end_attempt("Succeeded", report.message)
                return exits.SUCCEEDED
            journal.end_attempt(restart_reason := failure.reason, failure.message)
            progressed = journal.furthest_step > furthest
            if not journal.furthest_step:  # it may be a script that tells of no steps
                progressed = time.monotonic() - began > _HEALTHY_SECONDS and failure.reason != HANG
            alike = report.failure and _kind(report.failure) == _kind(failure)
            repeats = repeats + 1 if alike and not progressed else 1
            if not self._may_retry(failure, repeats):
                return exits.JOB_FAILED
            failures_in_a_row = 1 if progressed or failure.mended else failures_in_a_row + 1
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._terminating.wait(), pause_after(failures_in_a_row))
        journal.enter("interrupted", "Stopped before the job ended")
        return exits.INTERRUPTED

    def _may_retry(self, failure: Failure, repeats: int) -> bool:
        report = self._journal.report
        verdict = self._plan.retry.judge(failure, report.retries_spent, repeats)
        report.failure, report.retries_spent = verdict.failure, verdict.retries_spent
        if verdict.retry:
            message = f"Attempt {report.attempts} failed: {failure.message}"
            self._journal.notice(Notice(failure.reason, message, warning=True))
            self._journal.enter("restarting", "Restarting the ranks in place")
        else:
            self._journal.enter("failed", verdict.failure.message)
        return verdict.retry

    async def _gather(self) -> bool:
        """Wait until all workers are here and old news is gone. False if we must stop instead."""
        inbox = self._members.inbox
        while not self._terminating.is_set():
            await asyncio.sleep(0)  # the news of a killed mpiexec comes by callback
            if missing := self._members.missing():
                some = ", ".join(map(str, missing[:8])) + (", ..." if missing[8:] else "")
                self._journal.report.message = f"Waiting for worker(s) {some} to connect"
            elif inbox.empty():
                return True
            await inbox.get()
        return False

    def _append(self, line: dict[str, Any]) -> None:
        if present := self._members.present:
            present[min(present)].channel.send(Append(line))

    def _run_on_worker(self, worker: int, command: str) -> None:
        if member := self._members.present.get(worker):
            member.channel.send(RunDaemon(command))

    def _terminate(self) -> None:
        self._terminating.set()
        self._members.inbox.put_nowait((None, Terminate()))


def _kind(failure: Failure) -> tuple[str, int | None, bool]:
    return failure.reason, failure.exit_code, failure.mended


def main(arguments: list[str]) -> int:
    async def run() -> int:
        return await Launcher(settle_in(LauncherPlan)).run()

    return asyncio.run(run())
