"""Start a rank's process: forked from the warm spare where that is safe, and otherwise cold."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsjob_runtime.agent.environment import worker_environment
from dsjob_runtime.agent.preloads import Preload, plan_preload
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.host.container import log_lines
from dsjob_runtime.host.processes import Child, Children, OnLines
from dsjob_runtime.rank.records import Notice
from dsjob_runtime.wire import codec
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.plan import AgentPlan

# It is alone in its directory, because Python puts that first on sys.path at start-up.
_PROGRAM = Path(__file__).parents[1] / "spare" / "serve.py"
_FORK_SECONDS = 20
_WARM_UP_SECONDS = 150


class Spare:
    """The agent's handle on a warm spare: a process that has done the heavy imports."""

    def __init__(
        self,
        preload: Preload,
        environment: Mapping[str, str],
        children: Children,
        on_output: OnLines,
    ) -> None:
        self.preload = preload
        self.ready: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._environment = environment
        self._children = children
        self._socket, child_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(_FORK_SECONDS)
        command = [
            *preload.interpreter,
            str(_PROGRAM),
            str(child_socket.fileno()),
            codec.dumps(preload),
        ]
        with child_socket:
            self.process = children.start(
                command, environment, on_output, pass_fds=[child_socket.fileno()]
            )
        asyncio.get_running_loop().add_reader(self._socket, self._on_ready)

    @property
    def has_died(self) -> bool:
        """Whether the spare became ready and has since been killed."""
        return self.process.ended.done() and self.ready.done() and self.ready.result()

    def fork(
        self,
        command: list[str],
        environment: Mapping[str, str],
        on_lines: OnLines,
        fds: Sequence[int],
    ) -> Child | None:
        """Fork a rank, or return None if that fails.

        This blocks, so that the rank's PID is registered before it can be reaped.
        """
        # Send only the differences: imports may have changed other variables, as in a cold start.
        changed = {
            k: value for k, value in environment.items() if self._environment.get(k) != value
        }
        request = json.dumps([command[len(self.preload.interpreter) :], changed]).encode()
        output, write_end = os.pipe()
        try:
            socket.send_fds(self._socket, [request], [write_end, *fds])
            return self._children.translate(int(self._socket.recv(32)), output, on_lines)
        except (OSError, ValueError):
            os.close(output)
            self.close()
            return None
        finally:
            os.close(write_end)

    def close(self) -> None:
        self.process.signal(signal.SIGKILL)
        if self.ready.done():
            self._socket.close()

    def _on_ready(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        reply = b""
        with contextlib.suppress(OSError):
            reply = self._socket.recv(32)
        self.ready.set_result(bool(reply))


class Starter:
    """Keeps a warm spare up to date, and starts ranks from it if it is ready."""

    def __init__(
        self, plan: AgentPlan, command: list[str], children: Children, relay: Relay
    ) -> None:
        self._plan = plan
        self._command = command
        self._children = children
        self._relay = relay
        self._spare: Spare | None = None
        self.refresh()

    @property
    def persistent_pids(self) -> list[int]:
        """The PIDs of the processes that outlive an attempt."""
        spare = self._spare
        return [spare.process.pid] if spare and not spare.process.ended.done() else []

    def refresh(self) -> None:
        """Replace the spare if the script has changed or the spare has died."""
        environment = worker_environment(self._plan)
        is_wanted = self._plan.warm_spare and not self._plan.per_worker
        preload = plan_preload(self._command, environment) if is_wanted else None
        if self._spare and (self._spare.preload != preload or self._spare.has_died):
            self._spare.close()
            self._spare = None
        if preload and not self._spare:
            with contextlib.suppress(OSError):  # a cold start will report the error
                self._spare = Spare(preload, environment, self._children, self._on_output)

    async def wait_until_warm(self) -> None:
        """Wait for the spare's imports. That costs nothing: a cold rank would do the same ones."""
        if spare := self._spare:
            await asyncio.wait([spare.ready], timeout=_WARM_UP_SECONDS)
            if not (spare.ready.done() and spare.ready.result()):
                message = "The warm spare failed to start, so ranks start cold. See a worker's log."
                self._relay.send(p.Noted(Notice("NoWarmSpare", message)))

    def start(
        self,
        command: list[str],
        environment: Mapping[str, str],
        on_lines: OnLines,
        fds: Sequence[int],
    ) -> Child:
        """Start a rank. `command` may differ from the spare's only in the program's arguments."""
        spare = self._spare
        is_warm = spare and spare.ready.done() and spare.ready.result()
        child = spare.fork(command, environment, on_lines, fds) if spare and is_warm else None
        return child or self._children.start(command, environment, on_lines, pass_fds=fds)

    def _on_output(self, lines: list[str]) -> None:
        log_lines(*(f"[spare] {self._relay.redact(line)}" for line in lines))
