"""Signs of life that a rank shows without saying anything, from /proc."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

_BYTES_OF_WORK = 4 << 20  # more than a log that repeats itself would write
_TICKS_OF_WORK = os.sysconf("SC_CLK_TCK") // 5  # between two looks, a second apart


@dataclass
class Usage:
    ticks: int = 0
    moved: int = 0  # bytes read and written
    frozen: bool = False


def usage_by_session() -> dict[int, Usage]:
    """A rank leads a session, which has its helpers in it."""
    sessions: dict[int, Usage] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            fields = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            usage = sessions.setdefault(int(fields[3]), Usage())
            usage.ticks += sum(map(int, fields[11:15]))
            usage.frozen |= fields[0] == b"T"
            counts = Path("/proc", name, "io").read_bytes().split()
            usage.moved += int(counts[1]) + int(counts[3]) + int(counts[9])
    return sessions


class Vitals:
    def __init__(self) -> None:
        self._ticks = self._moved = 0

    def is_working(self, usage: Usage, cpu_counts: bool) -> bool:
        computed = cpu_counts and usage.ticks - self._ticks >= _TICKS_OF_WORK
        moved = abs(usage.moved - self._moved) >= _BYTES_OF_WORK
        self._ticks, self._moved = usage.ticks, usage.moved if moved else self._moved
        return computed or moved
