"""The job's progress, from the latest step of each rank."""

from collections.abc import Callable

from dsjob_runtime.records import Step
from dsjob_runtime.report import Progress


def combine(
    latest: dict[int, Step], ranks: int, slow: tuple[int, float] | None = None
) -> Progress | None:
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

    return Progress(
        step=first.step,
        total_steps=first.total_steps,
        loss=first.loss,
        validation_loss=first.validation_loss,
        tflops=rate(lambda step: step.flops, 1e12),
        samples_per_second=rate(lambda step: step.samples),
        kept_seconds=first.kept_seconds,
        slow_rank=slow[0] if slow else None,
        slow_ratio=slow[1] if slow else None,
    )
