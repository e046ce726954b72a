"""Run the image's mpiexec (MPICH or Open MPI), with the agents' channel in place of ssh."""

import asyncio
import json
import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dsjob_runtime.host.processes import Child, Children, OnLines
from dsjob_runtime.mpi import shim

_REMOTE_SHELL = Path(shim.__file__).with_name("remote-shell")
_HOST_PREFIX = "dsjob-worker-"


@dataclass(frozen=True)
class Mpi:
    """An MPI installation."""

    path: str
    family: str
    version: str

    def __str__(self) -> str:
        return f"{self.family} {self.version}"

    def options(self, hostfile: Path, address: str) -> list[str]:
        """Return mpiexec's options. `address` is where the daemons can reach the launcher."""
        if self.family == "MPICH":
            return [
                *("-f", str(hostfile), "-launcher", "rsh", "-launcher-exec", str(_REMOTE_SHELL)),
                *("-localhost", address, "-genvnone", "-wdir", "/"),
            ]
        old = int(self.version.split(".")[0]) < 5
        flag, module = ("--mca", "plm_rsh") if old else ("--prtemca", "plm_ssh")
        return [
            *("--hostfile", str(hostfile), flag, f"{module}_agent", str(_REMOTE_SHELL)),
            *(flag, f"{module}_no_tree_spawn", "1"),  # workers can't start processes on each other
            *("--allow-run-as-root", "--bind-to", "none", "--wdir", "/"),
        ]

    def hostfile(self, workers: list[int], slots: int) -> str:
        # Placeholder names: mpiexec would start ranks locally for an address that it took for its
        # own.
        separator = ":" if self.family == "MPICH" else " slots="
        return "".join(f"{_HOST_PREFIX}{worker}{separator}{slots}\n" for worker in workers)


def _parse_version(path: str, version_text: str) -> Mpi | None:
    """Identify the MPI from the output of `mpiexec --version`."""
    if found := re.search(r"HYDRA build details:\s+Version:\s+(\S+)", version_text):
        return Mpi(path, "MPICH", found[1])
    if found := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+\.\S+)", version_text):
        return Mpi(path, "Open MPI", found[1])
    return None


async def find_mpi(children: Children) -> Mpi | None:
    """Return the supported MPI on the PATH, if there is one."""
    if not (path := shutil.which("mpiexec")):
        return None
    lines: list[str] = []
    await children.start([path, "--version"], os.environ, lines.extend).ended
    return _parse_version(path, "\n".join(lines))


class Mpiexec:
    """Starts mpiexec, and forwards each of its remote commands to a worker."""

    def __init__(self, mpi: Mpi, children: Children, scratch: str) -> None:
        self.mpi = mpi
        self._children = children
        self._hostfile = Path(scratch, "hostfile")
        self._socket = Path(scratch, "shell.sock")
        self._shells: dict[int, asyncio.StreamWriter] = {}

    async def listen(self, run_on_worker: Callable[[int, str], None]) -> None:
        async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            if request := await reader.readline():  # empty if it was killed before it sent one
                host, command = json.loads(request)
                worker = int(host.removeprefix(_HOST_PREFIX))
                self.hang_up(worker)
                self._shells[worker] = writer
                run_on_worker(worker, command)

        self._server = await asyncio.start_unix_server(relay, self._socket, backlog=4096)

    def hang_up(self, worker: int) -> None:
        """Close a worker's remote shell, which mpiexec sees as the end of its command."""
        if shell := self._shells.pop(worker, None):
            shell.close()

    def start(self, workers: list[int], slots: int, address: str, on_lines: OnLines) -> Child:
        self._hostfile.write_text(self.mpi.hostfile(workers, slots))
        command = [
            self.mpi.path,
            *self.mpi.options(self._hostfile, address),
            *("-n", str(len(workers) * slots), sys.executable, "-I", "-S", shim.__file__),
        ]
        variables = {
            "DSJOB_PYTHON": sys.executable,
            "DSJOB_SHELL_SOCKET": str(self._socket),
            "SHELL": "/bin/sh",  # what the agents run its commands with
            # Otherwise it queries DNS for each placeholder name, and stalls if no server responds.
            "RES_OPTIONS": "attempts:0",
        }
        return self._children.start(command, {**os.environ, **variables}, on_lines)
