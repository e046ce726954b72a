"""Poll running launchers for their reports.

Each launcher has a separate task, so that a slow or malicious one delays no other job.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from deepspeed_operator.controller.api import Api
from deepspeed_operator.controller.children.common import REPORT_PORT
from deepspeed_operator.controller.pod import Pod
from deepspeed_operator.controller.report import MAX_BYTES, parse_report
from deepspeed_operator.kube import path
from dsjob_runtime.wire.report import Report

_TIMEOUT_SECONDS = 3
_STARTING_SECONDS = 1
_RUNNING_SECONDS = 5
_TOLERATED_FAILURES = 5  # in a row, before the error is reported
_MAX_POLLS_PER_SECOND = 20  # over all jobs, as each poll of a running job becomes a write


@dataclass
class Poll:
    """The polling task and latest result for one launcher pod."""

    pod_uid: str
    task: "asyncio.Task[None] | None" = None
    report: Report | None = None
    error: str | None = None


class ReportPoller:
    """Keeps the latest report of each job, and calls `on_change` when it changes."""

    def __init__(
        self, api: Api, http: aiohttp.ClientSession, on_change: Callable[[str], None]
    ) -> None:
        self._api = api
        self._http = http
        self._on_change = on_change
        self._polls: dict[str, Poll] = {}

    def latest(self, job_uid: str) -> Poll | None:
        return self._polls.get(job_uid)

    def follow(self, job_uid: str, namespace: str, launcher: Pod | None) -> None:
        """Poll this launcher for the job from now on, or stop polling if it is None."""
        if (poll := self._polls.get(job_uid)) and launcher and poll.pod_uid == launcher.uid:
            return
        if (poll := self._polls.pop(job_uid, None)) and poll.task:
            poll.task.cancel()
        if launcher:
            poll = self._polls[job_uid] = Poll(launcher.uid)
            poll.task = asyncio.create_task(self._keep_polling(poll, namespace, launcher))

    async def _keep_polling(self, poll: Poll, namespace: str, launcher: Pod) -> None:
        failures = 0
        while True:
            before = (poll.report, poll.error)
            try:
                async with asyncio.timeout(_TIMEOUT_SECONDS):
                    report = parse_report(await self._fetch(namespace, launcher))
                failure = None if report else "it is not valid"
            except (aiohttp.ClientError, TimeoutError) as error:
                report, failure = None, type(error).__name__
            failures = failures + 1 if failure else 0
            poll.report = report or poll.report
            failing = failures > _TOLERATED_FAILURES
            poll.error = f"Can't read the launcher's report: {failure}" if failing else None
            if (poll.report, poll.error) != before:
                self._on_change(launcher.job_uid)
            settled = failing or (poll.report and poll.report.state == "running")
            interval = _RUNNING_SECONDS if settled else _STARTING_SECONDS
            await asyncio.sleep(max(interval, len(self._polls) / _MAX_POLLS_PER_SECOND))

    async def _fetch(self, namespace: str, launcher: Pod) -> bytes:
        if self._api.in_cluster:
            host = f"[{launcher.address}]" if ":" in str(launcher.address) else launcher.address
            url = f"http://{host}:{REPORT_PORT}/report"
            response = await self._http.get(url, allow_redirects=False, auto_decompress=False)
        else:  # pod IPs are unreachable from outside the cluster
            pod = path("v1", "Pod", namespace, f"{launcher.name}:{REPORT_PORT}")
            response = await self._api.stream("GET", f"{pod}/proxy/report")
        async with response:
            try:
                return await response.content.readexactly(MAX_BYTES + 1)
            except asyncio.IncompleteReadError as incomplete:
                return incomplete.partial
