"""Child processes: start them, read their output, reap them, and leave none behind."""

import asyncio
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILLS_AT_ONCE = 64  # asyncio loses signals if a few hundred are pending
_MAX_LINE_BYTES = 1 << 16
# A carriage return ends a line too, or a progress bar would show nothing until it finished.
_LINE_END = re.compile(rb"\r\n|[\r\n]")

_prctl = ctypes.CDLL(None).prctl

OnLines = Callable[[list[str]], None]


class LineReader:
    """Reads a pipe in the event loop, and delivers its lines."""

    def __init__(self, output: int, on_lines: OnLines) -> None:
        self._output: int | None = output
        self._on_lines = on_lines
        self._unfinished = b""
        os.set_blocking(output, False)
        asyncio.get_running_loop().add_reader(output, self._read)

    def drain(self) -> None:
        """Deliver all output written so far, including an unfinished line."""
        self._read()
        self._finish_line()

    def _read(self) -> None:
        if self._output is None:
            return
        try:
            data = os.read(self._output, 1 << 20)
        except BlockingIOError:
            return
        if not data:
            asyncio.get_running_loop().remove_reader(self._output)
            os.close(self._output)
            self._output = None
        *lines, self._unfinished = _LINE_END.split(self._unfinished + data)
        self._emit(lines)
        if not data or len(self._unfinished) > _MAX_LINE_BYTES:
            self._finish_line()

    def _finish_line(self) -> None:
        rest, self._unfinished = self._unfinished, b""
        self._emit([rest] if rest else [])

    def _emit(self, lines: list[bytes]) -> None:
        if lines:
            self._on_lines([line.decode(errors="replace") for line in lines])


class Child(LineReader):
    """A child process whose stdout and stderr are merged and delivered line by line."""

    def __init__(self, pid: int, output: int, on_lines: OnLines) -> None:
        super().__init__(output, on_lines)
        self.pid = pid
        self.ended: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def signal(self, number: int) -> None:
        if not self.ended.done():
            os.kill(self.pid, number)

    def _reaped(self, status: int) -> None:
        self.drain()  # deliver its last output before its exit
        self.ended.set_result(status)


class Children:
    """All descendants of this process. Create only one: it reaps every child, as PID 1 must."""

    def __init__(self) -> None:
        self._started: dict[int, Child] = {}
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # adopt orphans, even when not PID 1
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        on_lines: OnLines,
        *,
        pass_fds: Sequence[int] = (),
        directory: str | None = None,
        parent_death_signal: int = signal.SIGKILL,
    ) -> Child:
        """Start a child in a new session. It gets `parent_death_signal` if this one dies."""
        output, write_end = os.pipe()
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=write_end,
                stderr=write_end,
                pass_fds=pass_fds,
                start_new_session=True,  # a terminal's Ctrl-C must reach only the parent
                preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, int(parent_death_signal), 0, 0, 0),
            )
        except OSError:
            os.close(output)
            raise
        finally:
            os.close(write_end)
        process.returncode = 0  # otherwise Popen would reap it first
        return self.translate(process.pid, output, on_lines)

    def translate(self, pid: int, output: int, on_lines: OnLines) -> Child:
        """Track a child that was started elsewhere. `output` is the read end of its pipe."""
        child = self._started[pid] = Child(pid, output, on_lines)
        return child

    async def kill_all(self, keep: Sequence[int] = ()) -> None:
        """Kill all descendants and wait for them, even those that left their session or group."""
        while pids := set(_child_pids()).difference(keep):
            for count, pid in enumerate(pids, 1):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
                if count % _KILLS_AT_ONCE == 0:
                    await asyncio.sleep(0.005)
            await asyncio.sleep(0.005)
            self._reap()

    async def terminate(self, children: Sequence[Child], seconds: float) -> None:
        """Send SIGTERM to `children`, and wait up to `seconds` for them to exit.

        If one dies of the signal, as a shell does, its orphans are adopted and get SIGTERM too.
        """
        deadline = time.monotonic() + seconds
        others = set(_child_pids()).difference(child.pid for child in children)
        signaled: set[int] = set()
        while pids := set(_child_pids()) - others:
            for pid in pids - signaled:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGTERM)
            if time.monotonic() >= deadline:
                return
            signaled |= pids
            await asyncio.sleep(0.05)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._started.pop(found[0], None):
                    child._reaped(os.waitstatus_to_exitcode(found[1]))


async def terminate_processes(processes: Sequence[tuple[int, int | None]], seconds: float) -> None:
    """Send SIGTERM to processes, given by PID and start time, and wait up to `seconds`."""
    deadline = time.monotonic() + seconds

    def running() -> list[int]:
        return [pid for pid, started in processes if started and start_time(pid) == started]

    for pid in running():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGTERM)
    while running() and time.monotonic() < deadline:
        await asyncio.sleep(0.05)


def start_time(pid: int) -> int | None:
    """Return what tells a process from a later one with its PID, or None if it has exited."""
    with contextlib.suppress(OSError):
        fields = Path("/proc", str(pid), "stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else int(fields[19])
    return None


def _child_pids() -> list[int]:
    pids = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            parent = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1]
            if int(parent) == os.getpid():
                pids.append(int(name))
    return pids
