"""Detect from /proc whether a rank that sends no heartbeats is still active."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

_MIN_IO_BYTES = 4 << 20  # more than a repeating log message would write
_MIN_CPU_TICKS = os.sysconf("SC_CLK_TCK") // 5  # CPU ticks between two samples, a second apart


@dataclass
class Usage:
    """The cumulative CPU ticks and I/O of a session, and whether a signal has stopped it."""

    ticks: int = 0
    io_bytes: int = 0  # bytes read and written
    frozen: bool = False


def usage_by_session() -> dict[int, Usage]:
    """Return the usage by session ID. Each rank leads a session that includes its helpers."""
    sessions: dict[int, Usage] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            usage = sessions.setdefault(int(fields[3]), Usage())
            usage.ticks += sum(map(int, fields[11:15]))
            usage.frozen |= fields[0] == b"T"
            counts = Path("/proc", name, "io").read_bytes().split()
            usage.io_bytes += int(counts[1]) + int(counts[3]) + int(counts[9])
    return sessions


class ActivityMonitor:
    """Compares successive usage samples of one rank."""

    def __init__(self) -> None:
        self._ticks = self._io_bytes = 0

    def is_active(self, usage: Usage, cpu_counts: bool) -> bool:
        """Return whether the rank has done significant I/O or, if `cpu_counts`, computation."""
        computed = cpu_counts and usage.ticks - self._ticks >= _MIN_CPU_TICKS
        did_io = abs(usage.io_bytes - self._io_bytes) >= _MIN_IO_BYTES
        self._ticks = usage.ticks
        if did_io:  # otherwise let slow I/O accumulate
            self._io_bytes = usage.io_bytes
        return computed or did_io
