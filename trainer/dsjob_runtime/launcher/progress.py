"""The job's progress, from the latest step of each rank."""

from collections.abc import Callable

from dsjob_runtime.rank.records import Step
from dsjob_runtime.wire.report import Progress


def combine(
    latest: dict[int, Step],
    ranks: int,
    slow: tuple[int, float] | None = None,
    earlier: Progress | None = None,
) -> Progress | None:
    """`earlier` is where the attempts before this one got to."""
    if not (first := latest.get(0)):
        return None

    def rate(work: Callable[[Step], float | None], unit: float = 1) -> float | None:
        """Absent until every rank has told: a part of the sum would be a wrong figure."""
        rates = [
            amount / step.seconds / unit
            for step in latest.values()
            if (amount := work(step)) is not None and step.seconds > 0
        ]
        return sum(rates) if len(rates) == ranks else None

    held = [s.memory.get("device_peak") or s.memory.get("host_resident") for s in latest.values()]
    kept_seconds, first_step = _kept(first, earlier)
    return Progress(
        step=first.step,
        total_steps=first.total_steps,
        loss=first.loss,
        validation_loss=first.validation_loss,
        tflops=rate(lambda step: step.flops, 1e12),
        samples_per_second=rate(lambda step: step.samples),
        memory_bytes=max(filter(None, held), default=None),
        kept_seconds=kept_seconds,
        first_step=first_step,
        slow_rank=slow[0] if slow else None,
        slow_ratio=slow[1] if slow else None,
    )


def _kept(now: Step, earlier: Progress | None) -> tuple[float | None, int | None]:
    """A script knows only this attempt's time. Of the earlier time, the share of the steps up to
    the one that it resumed from was kept."""
    if now.first_step is None or not earlier or earlier.first_step is None:
        return now.kept_seconds, now.first_step
    share = (now.first_step - earlier.first_step) / max(1, earlier.step - earlier.first_step)
    before = (earlier.kept_seconds or 0) * min(1, max(0, share))
    return before + (now.kept_seconds or 0), min(now.first_step, earlier.first_step)
