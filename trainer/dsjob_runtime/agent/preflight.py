"""Run this worker's preflight check: the built-in one, and then the user's command."""

import asyncio
import contextlib
import dataclasses
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.agent.environment import worker_environment
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.host.container import log_lines
from dsjob_runtime.host.processes import Children
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import AgentPlan

# It is alone in its directory, because Python puts that first on sys.path.
_PROGRAM = Path(__file__).parents[1] / "preflight" / "check.py"
_RESULT = "preflight result: "  # begins the lines in which it reports
_MAX_MESSAGE_LENGTH = 300


class Preflight:
    """Answers each Check in the background, so that the agent can take other commands."""

    def __init__(self, plan: AgentPlan, children: Children, relay: Relay) -> None:
        self._plan = plan
        self._children = children
        self._relay = relay
        self._task: asyncio.Task[None] | None = None
        self._stop = asyncio.Event()

    def start(self, check: p.Check) -> None:
        self._stop = asyncio.Event()
        self._task = asyncio.create_task(self._answer(check))

    def stop_collective(self) -> None:
        """Stop waiting for a partner that has failed."""
        self._stop.set()

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _answer(self, check: p.Check) -> None:
        preflight = check.preflight
        result = await self._run_built_in(check) if preflight.built_in else p.Checked()
        if preflight.command and result.problem in (None, "collective"):
            failure, _ = await self._run(preflight.command, preflight.timeout_seconds)
            if failure:
                message = f"the command {failure}"
                result = dataclasses.replace(result, problem="command", message=message)
        self._relay.send(dataclasses.replace(result, message=result.message[:_MAX_MESSAGE_LENGTH]))

    async def _run_built_in(self, check: p.Check) -> p.Checked:
        settings = json.dumps({**vars(check), "preflight": None, "gpus": self._plan.gpus})
        command = [sys.executable, str(_PROGRAM), settings]
        failure, lines = await self._run(command, check.preflight.timeout_seconds, self._stop)
        results = [p.Checked(**json.loads(line)) for line in lines]
        if problem := next((result for result in results if result.problem), None):
            return problem
        products = [r.product_seconds for r in results if r.product_seconds]
        collectives = [r.collective_seconds for r in results if r.collective_seconds]
        times = p.Checked(None, "", max(products, default=None), max(collectives, default=None))
        if not failure:
            return times
        if self._stop.is_set() or (check.workers > 1 and len(products) >= max(1, self._plan.gpus)):
            return dataclasses.replace(
                times, problem="collective", message=f"its collective {failure}"
            )
        return p.Checked("error", f"it {failure}")

    async def _run(
        self, command: Sequence[str], seconds: float, stop: asyncio.Event | None = None
    ) -> tuple[str | None, list[str]]:
        """Run a program, and return how it failed, if it did, and the results that it printed."""
        results: list[str] = []
        last_line = ""

        def on_output(lines: list[str]) -> None:
            nonlocal last_line
            for line in filter(str.strip, map(self._relay.redact, lines)):
                if stop and line.startswith(_RESULT):
                    results.append(line.removeprefix(_RESULT))
                else:
                    log_lines(f"[preflight] {line}")
                    last_line = f": {line}"

        try:
            child = self._children.start(command, worker_environment(self._plan), on_output)
        except OSError as error:
            return f"can't be run: {error.strerror}", []
        stopped = asyncio.ensure_future((stop or asyncio.Event()).wait())
        try:
            ends: list[asyncio.Future[Any]] = [child.ended, stopped]
            await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            status = child.ended.result() if child.ended.done() else None
            unfinished = "lost its partner" if stopped.done() else f"did not end in {seconds} s"
        finally:
            stopped.cancel()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        if status is None:
            return unfinished, results
        return f"{failures.describe_exit(status)}{last_line}" if status else None, results
