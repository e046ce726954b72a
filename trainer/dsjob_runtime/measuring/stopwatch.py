"""Time by phase. A GPU runs behind its program, so there the marks are events in its own queue of
work: they are read later, and nothing waits for them."""

import itertools
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import torch

from dsjob_runtime.rank.records import OTHER

_Mark = tuple[str, Any]  # the phase that begins, and a time or a CUDA event


@dataclass(frozen=True)
class Lap:
    marks: list[_Mark]

    def is_over(self) -> bool:
        """Whether the device has got to its end."""
        end = self.marks[-1][1]
        return isinstance(end, float) or end.query()

    def seconds(self) -> dict[str, float]:
        """Only for a lap that is over."""
        phases: dict[str, float] = {}
        for (phase, start), (_, end) in itertools.pairwise(self.marks):
            span = end - start if isinstance(end, float) else start.elapsed_time(end) / 1000
            phases[phase] = phases.get(phase, 0) + span
        return phases


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._marks: list[_Mark] = [(OTHER, self._now())]

    def __len__(self) -> int:
        return len(self._marks)

    def enter(self, phase: str) -> None:
        if phase != self._marks[-1][0]:
            self._marks.append((phase, self._now()))

    def lap(self) -> Lap:
        """All since the last lap. The phase goes on."""
        end = self._marks[-1][0], self._now()
        marks, self._marks = [*self._marks, end], [end]
        return Lap(marks)

    def _now(self) -> Any:
        if not self._gpu:
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._gpu))
        return event
