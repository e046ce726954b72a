"""The agent's side of the connections from the shims that mpiexec starts."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable


class Shim:
    """A connected shim, with the environment and PMI descriptor that MPI gave it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        message, self.fds, _, _ = socket.recv_fds(connection, 1 << 20, 1)
        self.environment: dict[str, str] = json.loads(message)
        self.rank = int(self.environment.get("PMI_RANK") or self.environment["PMIX_RANK"])
        if self.fds:  # the rank inherits the descriptor under the same number
            self.environment["PMI_FD"] = str(self.fds[0])

    def exit_with(self, code: int) -> None:
        """Make the shim exit with `code`, which mpiexec takes for the rank's."""
        with contextlib.suppress(OSError):
            self._connection.send(str(code).encode())
        self.close()

    def close(self) -> None:
        self._connection.close()
        while self.fds:
            os.close(self.fds.pop())


def listen_for_shims(path: str, on_shim: Callable[[Shim], None]) -> None:
    """Listen on the Unix socket `path`, and call `on_shim` for each shim that connects."""
    loop = asyncio.get_running_loop()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen(1024)

    def read_request(connection: socket.socket) -> None:
        loop.remove_reader(connection)
        try:
            shim = Shim(connection)
        except (OSError, ValueError):  # killed before it sent its request
            connection.close()
        else:
            on_shim(shim)

    def accept() -> None:
        connection, _ = listener.accept()
        loop.add_reader(connection, read_request, connection)

    loop.add_reader(listener, accept)
