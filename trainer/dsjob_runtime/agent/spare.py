"""The agent's end of its warm spare."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsjob_runtime.agent.preloads import Preload
from dsjob_runtime.host.processes import Child, Children, OnLines
from dsjob_runtime.wire import codec

# In a folder of its own, which comes first on its path until it can change that.
_PROGRAM = Path(__file__).parents[1] / "spare" / "serve.py"
_FORK_SECONDS = 20


class Spare:
    def __init__(
        self, preload: Preload, environment: Mapping[str, str], children: Children, hear: OnLines
    ) -> None:
        self.preload = preload
        self.ready: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._environment, self._children = environment, children
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(_FORK_SECONDS)
        command = [*preload.interpreter, str(_PROGRAM), str(theirs.fileno()), codec.dumps(preload)]
        with theirs:
            self.process = children.start(command, environment, hear, pass_fds=[theirs.fileno()])
        asyncio.get_running_loop().add_reader(self._socket, self._hear_ready)

    @property
    def is_spent(self) -> bool:
        """It did work, and has been killed since."""
        return self.process.ended.done() and self.ready.done() and self.ready.result()

    def fork(
        self,
        command: list[str],
        environment: Mapping[str, str],
        on_lines: OnLines,
        fds: Sequence[int],
    ) -> Child | None:
        """None if it can't. This blocks, so that the rank is known before it can be reaped."""
        # Only what is new: its imports may have changed the rest, as they would in a cold start.
        new = {k: value for k, value in environment.items() if self._environment.get(k) != value}
        request = json.dumps([command[len(self.preload.interpreter) :], new]).encode()
        output, their_end = os.pipe()
        try:
            socket.send_fds(self._socket, [request], [their_end, *fds])
            return self._children.adopt(int(self._socket.recv(32)), output, on_lines)
        except (OSError, ValueError):
            os.close(output)
            self.close()
            return None
        finally:
            os.close(their_end)

    def close(self) -> None:
        self.process.signal(signal.SIGKILL)
        if self.ready.done():
            self._socket.close()

    def _hear_ready(self) -> None:
        asyncio.get_running_loop().remove_reader(self._socket)
        answer = b""
        with contextlib.suppress(OSError):
            answer = self._socket.recv(32)
        self.ready.set_result(bool(answer))
