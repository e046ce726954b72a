"""Run the image's mpiexec (MPICH or Open MPI), with the agents' channel in place of ssh."""

import os
import re
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dsjob_runtime.host.processes import Child, Children, LineReader, OnLines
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

    def __init__(
        self, mpi: Mpi, children: Children, scratch: str, run_on_worker: Callable[[int, str], None]
    ) -> None:
        self.mpi = mpi
        self._children = children
        self._hostfile = Path(scratch, "hostfile")
        # The remote shell writes each command to a file here, and its host's name to a FIFO.
        self._commands = Path(scratch, "commands")
        self._commands.mkdir()
        os.mkfifo(self._commands / "hosts")
        # MPICH takes a shell's early exit for a failure, so there it waits on a FIFO that ends with
        # this process. Open MPI starts no more than 128 shells until some have exited.
        self._shell_waits_for = Path(os.devnull)
        if mpi.family == "MPICH":
            self._shell_waits_for = self._commands / "silence"
            os.mkfifo(self._shell_waits_for)
            os.open(self._shell_waits_for, os.O_RDWR)

        def forward(hosts: list[str]) -> None:
            for host in hosts:
                command = (self._commands / host).read_text()
                (self._commands / host).unlink()  # ext4 would flush a file that is overwritten
                run_on_worker(int(host.removeprefix(_HOST_PREFIX)), command)

        # Open for writing too, or each shell's exit would end the input.
        LineReader(os.open(self._commands / "hosts", os.O_RDWR), forward)

    def start(self, workers: list[int], slots: int, address: str, on_lines: OnLines) -> Child:
        self._hostfile.write_text(self.mpi.hostfile(workers, slots))
        command = [
            self.mpi.path,
            *self.mpi.options(self._hostfile, address),
            *("-n", str(len(workers) * slots), sys.executable, "-I", "-S", shim.__file__),
        ]
        variables = {
            "DSJOB_PYTHON": sys.executable,  # for an image whose mpiexec is a wrapper
            "DSJOB_SHELL_SOCKET": str(self._commands / "hosts"),
            "DSJOB_SHELL_WAITS_FOR": str(self._shell_waits_for),
            "SHELL": "/bin/sh",  # what the agents run its commands with
            # Otherwise it queries DNS for each placeholder name, and stalls if no server responds.
            "RES_OPTIONS": "attempts:0",
        }
        return self._children.start(command, {**os.environ, **variables}, on_lines)
