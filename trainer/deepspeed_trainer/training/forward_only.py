"""Passes with no gradients, whose results a workload's loss depends on."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from deepspeed_trainer.contracts import BATCH_MEAN, Batch, Measure, Tensors, Workload
from deepspeed_trainer.engines.base import Engine


def collect(engine: Engine, measure: Measure, batches: Iterable[Batch]) -> list[torch.Tensor]:
    """Return what `measure` gives for each batch. It stays on the device, so nothing waits."""
    results = []

    def keep(model: Callable[..., Any], tensors: Tensors) -> Tensors:
        results.append(measure(model, tensors))
        return {}

    engine.evaluate(batches, keep)
    return results


def batch_mean(workload: Workload, engine: Engine, batches: Iterable[Batch]) -> Tensors:
    """Return the workload's statistic over all ranks' batches, as a tensor to add to each.

    If the workload has none, the batches are not read.
    """
    if not workload.batch_statistic:
        return {}
    weights = []

    def weighed() -> Iterator[Batch]:
        for batch in batches:
            weights.append(batch.work.weight)
            yield batch

    sums = collect(engine, workload.batch_statistic, weighed())
    zero = torch.zeros((), dtype=torch.float64, device=engine.device)
    total = sum((value for value, weight in zip(sums, weights, strict=True) if weight), zero)
    both = torch.stack([total, zero + sum(weights)])
    torch.distributed.all_reduce(both)
    return {BATCH_MEAN: both[0] / both[1]}


def with_batch_mean(workload: Workload, engine: Engine, batches: Sequence[Batch]) -> list[Batch]:
    """Return a step's batches, ready for the workload's loss."""
    mean = batch_mean(workload, engine, batches)
    return [batch.with_tensors(mean) for batch in batches]
