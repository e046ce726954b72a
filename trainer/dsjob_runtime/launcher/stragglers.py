"""Detect a rank that is consistently slower than its peers.

A step takes as long as the slowest rank on every rank, so this compares `own_seconds`: the time in
which a rank waits for no other.
"""

import collections
import statistics
from typing import NamedTuple

from dsjob_runtime.rank.records import Step

_WINDOW = 12  # reported steps; an agent reports at most two per second
_MIN_RATIO = 1.5
_MIN_STEP_FRACTION = 0.05  # a smaller delay is not worth a warning


class _Timing(NamedTuple):
    """A reported step's means."""

    seconds: float
    own_seconds: float
    work: float


class Stragglers:
    """Keeps a window of each rank's recent steps."""

    def __init__(self) -> None:
        self._steps: dict[int, collections.deque[_Timing]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_WINDOW)
        )

    def observe(self, rank: int, step: Step) -> None:
        if step.own_seconds and step.samples:
            sums = step.seconds, step.own_seconds, step.tokens or step.samples
            self._steps[rank].append(_Timing(*(total / step.steps for total in sums)))

    def slowest(self) -> tuple[int, float] | None:
        """Return the straggler's rank and its time relative to its peers', if there is one."""
        full = {rank: steps for rank, steps in self._steps.items() if len(steps) == _WINDOW}
        if len(full) < 2:
            return None
        medians = {
            r: statistics.median([s.own_seconds for s in steps]) for r, steps in full.items()
        }
        rank = max(medians, key=medians.__getitem__)
        own = statistics.quantiles([s.own_seconds for s in full[rank]])[0]  # the lower quartile
        del medians[rank]
        peers = statistics.median(medians.values())
        if own < _MIN_RATIO * peers:
            return None
        # A rank with more work than the others is expected to take longer.
        work = {r: sum(s.work for s in steps) for r, steps in full.items()}
        ratio = own / peers / max(1, work.pop(rank) / statistics.median(work.values()))
        significant = own - peers > _MIN_STEP_FRACTION * statistics.median(
            s.seconds for s in full[rank]
        )
        return (rank, ratio) if ratio >= _MIN_RATIO and significant else None
