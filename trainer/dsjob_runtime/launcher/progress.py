"""Compute the job's progress from the latest step of each rank."""

from collections.abc import Callable, Iterable

from dsjob_runtime.rank.records import Step
from dsjob_runtime.wire.report import Progress


def combine(
    latest: dict[int, Step],
    ranks: int,
    slow: tuple[int, float] | None = None,
    earlier: Progress | None = None,
    mean_loss: float | None = None,
) -> Progress | None:
    """Return the job's progress, or None until rank 0 has reported a step.

    `slow` is a straggler's rank and slowdown. `earlier` is the progress of earlier attempts.
    `mean_loss` is that of a script's ranks, each of which knows only its own.
    """
    if not (rank_zero := latest.get(0)):
        return None

    memory = [s.memory.get("device_peak") or s.memory.get("host_resident") for s in latest.values()]
    kept_seconds, first_step = _retained_time(rank_zero, earlier)
    return Progress(
        step=rank_zero.step,
        total_steps=rank_zero.total_steps,
        loss=rank_zero.loss if mean_loss is None else mean_loss,
        validation_loss=rank_zero.validation_loss,
        tflops=total_rate(latest.values(), ranks, lambda step: step.flops, 1e12),
        samples_per_second=total_rate(latest.values(), ranks, lambda step: step.samples),
        memory_bytes=max(filter(None, memory), default=None),
        kept_seconds=kept_seconds,
        first_step=first_step,
        slow_rank=slow[0] if slow else None,
        slow_ratio=slow[1] if slow else None,
        unmeasured=[_explain(*item) for item in sorted(rank_zero.unmeasured.items())] or None,
    )


def total_rate(
    steps: Iterable[Step], ranks: int, work: Callable[[Step], float | None], unit: float = 1
) -> float | None:
    """Sum a rate over all ranks. None until each has reported, as a partial sum would mislead."""
    rates = [
        amount / step.seconds / unit
        for step in steps
        if (amount := work(step)) is not None and step.seconds > 0
    ]
    return sum(rates) if len(rates) == ranks else None


def _explain(name: str, cause: str) -> str:
    figure = "TFLOPS" if name == "flops" else name
    return f"The script has no figure for {figure}, because {cause}."


def _retained_time(current: Step, earlier: Progress | None) -> tuple[float | None, int | None]:
    """Return the time spent on steps that were not lost, and the step from which it counts.

    A script knows only this attempt's time. Of the earlier time, the fraction for the steps up to
    the one that it resumed from is added.
    """
    if current.first_step is None or not earlier or earlier.first_step is None:
        return current.kept_seconds, current.first_step
    fraction = (current.first_step - earlier.first_step) / max(1, earlier.step - earlier.first_step)
    before = (earlier.kept_seconds or 0) * min(1, max(0, fraction))
    return before + (current.kept_seconds or 0), min(current.first_step, earlier.first_step)
