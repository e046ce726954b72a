"""A rank that is steadily slower than its peers. All steps take as long as the slowest rank's, so
this compares the time that each spends on its own."""

import collections
import dataclasses
import statistics
from typing import Any

from dsjob_runtime.rank.records import Step

_STEPS = 12  # of those that the launcher hears of, which is two a second at most
_SLOWER = 1.5
_PART_OF_STEP = 0.05  # less than this is not worth a word


class Stragglers:
    def __init__(self) -> None:
        self._steps: dict[int, collections.deque[Step]] = collections.defaultdict(
            lambda: collections.deque(maxlen=_STEPS)
        )

    def hear(self, rank: int, step: Step) -> None:
        if step.own_seconds and step.samples:
            sums = ("seconds", "own_seconds", "samples", "tokens")
            means: dict[str, Any] = {name: (getattr(step, name) or 0) / step.steps for name in sums}
            self._steps[rank].append(dataclasses.replace(step, **means))

    def slowest(self) -> tuple[int, float] | None:
        """A rank, and how many times its peers' time it takes."""
        full = {rank: steps for rank, steps in self._steps.items() if len(steps) == _STEPS}
        if len(full) < 2:
            return None
        times = {rank: [s.own_seconds or 0 for s in steps] for rank, steps in full.items()}
        rank = max(times, key=lambda rank: statistics.median(times[rank]))
        own = statistics.quantiles(times.pop(rank))[0]  # it is this slow three times in four
        usual = statistics.median(map(statistics.median, times.values()))
        # A rank with more samples than the others is right to take longer.
        work = {r: sum(s.tokens or s.samples or 0 for s in steps) for r, steps in full.items()}
        ratio = own / usual / max(1, work.pop(rank) / statistics.median(work.values()))
        matters = own - usual > _PART_OF_STEP * statistics.median(s.seconds for s in full[rank])
        return (rank, ratio) if ratio >= _SLOWER and matters else None
