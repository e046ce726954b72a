"""Detect a rank that is consistently slower than its peers.

A step takes as long as the slowest rank on every rank, so this compares `own_seconds`: the time in
which a rank waits for no other.
"""

import collections
import dataclasses
import statistics
from typing import Any

from dsjob_runtime.rank.records import Step

_WINDOW = 12  # reported steps; an agent reports at most two per second
_MIN_RATIO = 1.5
_MIN_STEP_FRACTION = 0.05  # a smaller delay is not worth a warning


class Stragglers:
    """Keeps a window of each rank's recent steps."""

    def __init__(self) -> None:
        self._steps: dict[int, collections.deque[Step]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_WINDOW)
        )

    def observe(self, rank: int, step: Step) -> None:
        if step.own_seconds and step.samples:
            sums = ("seconds", "own_seconds", "samples", "tokens")
            means: dict[str, Any] = {name: (getattr(step, name) or 0) / step.steps for name in sums}
            self._steps[rank].append(dataclasses.replace(step, **means))

    def slowest(self) -> tuple[int, float] | None:
        """Return the straggler's rank and its time relative to its peers', if there is one."""
        full = {rank: steps for rank, steps in self._steps.items() if len(steps) == _WINDOW}
        if len(full) < 2:
            return None
        times = {rank: [s.own_seconds or 0 for s in steps] for rank, steps in full.items()}
        rank = max(times, key=lambda rank: statistics.median(times[rank]))
        own = statistics.quantiles(times.pop(rank))[0]  # the lower quartile
        peers = statistics.median(map(statistics.median, times.values()))
        # A rank with more work than the others is expected to take longer.
        work = {r: sum(s.tokens or s.samples or 0 for s in steps) for r, steps in full.items()}
        ratio = own / peers / max(1, work.pop(rank) / statistics.median(work.values()))
        significant = own - peers > _MIN_STEP_FRACTION * statistics.median(
            s.seconds for s in full[rank]
        )
        return (rank, ratio) if ratio >= _MIN_RATIO and significant else None
