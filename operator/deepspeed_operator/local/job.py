"""Start the launcher and the agents, and ensure that none of them outlives the run."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dsjob_runtime
from deepspeed_operator.api.resource import DeepSpeedJob
from deepspeed_operator.errors import NEEDS_TRAINER
from deepspeed_operator.job_files import (
    STORAGE_DIR,
    agent_plan_fields,
    file_variables,
    job_files,
    launcher_plan_fields,
    output_dir,
    plan_fields,
    rank_command,
)
from deepspeed_operator.local import environment
from deepspeed_operator.local.environment import CannotRunHere
from dsjob_runtime import failures
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.ports import reserved_port
from dsjob_runtime.host.processes import Child, Children, OnLines
from dsjob_runtime.wire import codec, exits
from dsjob_runtime.wire.plan import PLAN_VARIABLE, AgentPlan, LauncherPlan, Plan
from dsjob_runtime.wire.report import Report
from dsjob_runtime.wire.sync import SYNCED_FOLDER, UPLOAD_FAILED
from dsjob_runtime.wire.urls import missing_package, package_for

_HOST = "127.0.0.1"
_RUNTIME = [sys.executable, "-I", os.path.dirname(dsjob_runtime.__file__)]
_MAX_TEMP_PATH_LENGTH = 60  # it holds Unix sockets, whose paths are limited to 107 bytes
_AGENT_EXIT_SECONDS = 5  # to store the last lines of the logs


class LocalJob:
    """A job that runs on this machine."""

    def __init__(self, job: DeepSpeedJob, storage: Path) -> None:
        self._name, self._spec = job.metadata.name, job.spec
        self._id = str(uuid.uuid4())
        self._storage = storage.resolve()
        output = output_dir(job.spec, self._name, str(self._storage))
        self.output = job.spec.output_url or str(Path(output))
        self.unsynced: Path | None = None  # where the files that could not be uploaded are kept
        self._directory = _working_directory(job.spec.working_dir, self._storage)
        gpus = environment.visible_gpus() if job.spec.gpus_per_worker else []
        self._gpus = environment.assign_gpus(job.spec, gpus)
        if job.spec.train and not importlib.util.find_spec("deepspeed"):
            raise CannotRunHere(f"spec.train {NEEDS_TRAINER}")
        if (url := job.spec.output_url) and not importlib.util.find_spec(package_for(url)):
            raise CannotRunHere(f"spec.output {missing_package(url)}")

    async def run(self, on_lines: OnLines, on_report: Callable[[Report], None]) -> Report:
        """Run the job and return its final report.

        The first SIGINT or SIGTERM lets the ranks save a checkpoint. The second kills them.
        """
        self._children = Children()
        self._signals = 0
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal)
        parent = "/tmp" if len(tempfile.gettempdir()) > _MAX_TEMP_PATH_LENGTH else None
        with (
            tempfile.TemporaryDirectory(prefix="dsjob-", dir=parent) as scratch,
            reserved_port(_HOST) as self._channel_port,
            reserved_port(_HOST) as self._report_port,
        ):
            try:
                report = await self._supervise(Path(scratch), on_lines, on_report)
                on_report(report)  # the last steps may have come since the last poll
                self._keep_unsynced(Path(scratch), report)
                return report
            finally:
                await self._children.kill_all()

    async def _supervise(
        self, scratch: Path, on_lines: OnLines, on_report: Callable[[Report], None]
    ) -> Report:
        for name, text in job_files(self._spec).items():
            (scratch / name).write_text(text)
        last_report = scratch / "report.json"

        def without(*prefixes: str) -> OnLines:
            return lambda lines: on_lines([line for line in lines if not line.startswith(prefixes)])

        # Some lines are logged by both the launcher and an agent. Print them only once.
        self._launcher = self._start_launcher(
            scratch, last_report, without("[rank 0] ", "[worker 0] ")
        )
        agents = [
            self._start_agent(scratch, n, without("[dsjob] ")) for n in range(self._spec.workers)
        ]
        report = Report(generation=1)
        while not self._launcher.ended.done():
            for worker, agent in enumerate(agents):
                status = agent.ended.result() if agent.ended.done() else exits.SUCCEEDED
                if status not in (exits.SUCCEEDED, exits.JOB_FAILED):
                    return _failed(report, f"The agent of worker {worker}", status)
            if report.stuck_workers:  # a cluster would replace it
                message = f"Worker {report.stuck_workers[0]} has ranks that can't be killed"
                failure = Failure(failures.HANG, message)
                return dataclasses.replace(report, state="failed", failure=failure)
            await asyncio.wait([self._launcher.ended], timeout=0.2)
            on_report(report := await self._fetch_report() or report)
        if self._signals < 2:
            for agent in agents:
                agent.signal(signal.SIGTERM)
            await asyncio.wait([agent.ended for agent in agents], timeout=_AGENT_EXIT_SECONDS)
        if last_report.exists():
            return codec.loads(Report, last_report.read_text())
        if self._signals:
            return dataclasses.replace(report, state="interrupted")
        return _failed(report, "The launcher", self._launcher.ended.result())

    def _keep_unsynced(self, scratch: Path, report: Report) -> None:
        """Keep a script's output folders if their last upload failed."""
        if report.state != "succeeded" and any(n.reason == UPLOAD_FAILED for n in report.notices):
            self.unsynced = self._storage / f"{self._name}-unsynced-{self._id[:8]}"
            for folder in scratch.glob(f"worker-*/{SYNCED_FOLDER}"):
                self.unsynced.mkdir(exist_ok=True)
                shutil.move(folder, self.unsynced / folder.parent.name)

    def _on_signal(self) -> None:
        self._signals += 1
        self._launcher.signal(signal.SIGTERM if self._signals == 1 else signal.SIGKILL)

    def _start_launcher(self, scratch: Path, last_report: Path, on_lines: OnLines) -> Child:
        plan = LauncherPlan(
            **self._common_plan(scratch, "launcher"),
            **launcher_plan_fields(self._spec, local=True),
            workers=list(range(self._spec.workers)),
            first_workers=self._spec.workers,
            report_port=self._report_port,
            last_report_path=str(last_report),
            needs_shared_output=True,
        )
        return self._start(["launcher"], plan, environment.job_variables(self._spec, {}), on_lines)

    def _start_agent(self, scratch: Path, worker: int, on_lines: OnLines) -> Child:
        spec = self._spec
        plan = AgentPlan(
            **self._common_plan(scratch, f"worker-{worker}"),
            **agent_plan_fields(spec, local=True),
            job=self._name,
            job_id=self._id,
            worker=worker,
            launcher_host=_HOST,
            metrics_port=0,
            output_dir=self.output,
            workers_on_machine=spec.workers,
            secret_variables=[
                v.name for v in spec.env or () if "secretKeyRef" in (v.value_from or {})
            ],
        )
        paths = file_variables(spec, str(scratch), str(self._storage), self.output, plan.scratch)
        variables = environment.job_variables(spec, paths)
        command = rank_command(spec, sys.executable, str(scratch))
        argv = [environment.expand(arg, variables) for arg in command]
        variables["CUDA_VISIBLE_DEVICES"] = self._gpus[worker]
        return self._start(["agent", *argv], plan, variables, on_lines)

    def _common_plan(self, scratch: Path, name: str) -> dict[str, Any]:
        (scratch / name).mkdir()
        return {
            "generation": 1,
            "job_files": str(scratch),
            "scratch": str(scratch / name),
            "listen_host": _HOST,
            "channel_port": self._channel_port,
            **plan_fields(self._spec),
        }

    def _start(
        self, arguments: list[str], plan: Plan, variables: dict[str, str], on_lines: OnLines
    ) -> Child:
        return self._children.start(
            [*_RUNTIME, *arguments],
            {**environment.machine_variables(), **variables, PLAN_VARIABLE: codec.dumps(plan)},
            on_lines,
            directory=self._directory,
            parent_death_signal=signal.SIGTERM,
        )

    async def _fetch_report(self) -> Report | None:
        with contextlib.suppress(OSError, ValueError):  # it has not started yet, or has just exited
            reader, writer = await asyncio.open_connection(_HOST, self._report_port)
            with contextlib.closing(writer):
                writer.write(b"GET /report HTTP/1.1\r\n\r\n")
                return codec.loads(Report, (await reader.read()).partition(b"\r\n\r\n")[2])
        return None


def _working_directory(wanted: str | None, storage: Path) -> str | None:
    if wanted is None:
        return None
    path = Path(wanted)
    if path.is_relative_to(STORAGE_DIR):
        path = storage / path.relative_to(STORAGE_DIR)
    if not path.is_dir():
        raise CannotRunHere(f"spec.workingDir: {path} is not a folder on this machine")
    return str(path)


def _failed(report: Report, who: str, status: int) -> Report:
    failure = Failure(failures.LAUNCH_ERROR, f"{who} {failures.describe_exit(status)}")
    return dataclasses.replace(report, state="failed", failure=failure)
