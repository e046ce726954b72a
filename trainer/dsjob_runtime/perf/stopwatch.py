"""Time a rank's phases without synchronizing with its GPU.

On a GPU the marks are CUDA events in the current stream, which are read later.
"""

import itertools
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from dsjob_runtime.rank.records import OTHER

_Mark = tuple[str, Any]  # the phase that begins, and a time or a CUDA event


@dataclass(frozen=True)
class Lap:
    """The marks between two calls of `Stopwatch.lap`."""

    marks: list[_Mark]

    def is_over(self) -> bool:
        """Return whether the device has reached the lap's last mark."""
        end = self.marks[-1][1]
        return isinstance(end, float) or end.query()

    def seconds(self) -> dict[str, float]:
        """Return the seconds spent in each phase. The lap must be over."""
        phases: dict[str, float] = {}
        for (phase, start), (_, end) in itertools.pairwise(self.marks):
            span = end - start if isinstance(end, float) else start.elapsed_time(end) / 1000
            phases[phase] = phases.get(phase, 0) + span
        return phases


class Stopwatch:
    """Records a mark at each change of phase."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._marks: list[_Mark] = [(OTHER, self._now())]

    def __len__(self) -> int:
        return len(self._marks)

    def enter(self, phase: str) -> None:
        if phase != self._marks[-1][0]:
            self._marks.append((phase, self._now()))

    def lap(self) -> Lap:
        """Return the marks since the last lap. The current phase continues."""
        end = self._marks[-1][0], self._now()
        marks, self._marks = [*self._marks, end], [end]
        return Lap(marks)

    def _now(self) -> Any:
        if not self._gpu:
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event
