"""A rank's micro-batches for a step."""

from collections.abc import Sequence

from deepspeed_trainer.contracts import Batch, Work, Workload


def micro_batches(workload: Workload, share: Sequence[int], size: int, count: int) -> list[Batch]:
    """Always `count` of them, since each takes part in collectives. Spare ones have no weight."""
    parts = [share[start : start + size] for start in range(0, size * count, size)]
    return [
        workload.batch(part) if part else Batch(workload.batch([0]).tensors, Work())
        for part in parts
    ]


def total_work(batches: Sequence[Batch]) -> Work:
    return Work(*map(sum, zip(*(batch.work for batch in batches), strict=True)))
