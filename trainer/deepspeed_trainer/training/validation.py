"""Validation. It counts each sample exactly once, on any number of ranks."""

import math
import threading
from collections.abc import Iterator

from deepspeed_trainer.budget import Budget, Position
from deepspeed_trainer.config.monitoring import Validation
from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.data.loader import given_workers, micro_batches, prefetch
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.engines.base import Engine
from deepspeed_trainer.training import forward_only, oom_backoff
from deepspeed_trainer.training.run import Run
from dsjob_runtime.rank import heartbeat, records


def is_due(config: Validation, budget: Budget, since: Position, now: Position) -> bool:
    """Return whether an interval has passed. `config.dense` adds one near both ends of the run."""
    intervals = [config.every]
    progress, dense = budget.total.progress(now), config.dense
    if dense and (progress <= dense.first or progress >= 1 - dense.last):
        intervals.append(dense.every)
    return any(budget.length(every).is_due(since, now) for every in intervals)


def validate(run: Run, engine: Engine, sigterm: threading.Event) -> dict[str, float] | None:
    """Return the validation metrics, or None if any rank got SIGTERM before the last batch."""
    config, samples, comm = run.config, run.validation, run.comm
    assert samples is not None
    size = (config.validation or Validation()).batch_size or config.micro_batches(comm.size)[0]
    order = SampleOrder(
        len(samples), size * engine.data_ranks, seed=None, shard_sizes=samples.stretches()
    )
    total_weight = 0.0
    interrupted = False

    def load(step: int) -> Batch:
        indices = order.share(step, engine.data_rank, engine.data_ranks)
        (batch,) = micro_batches(samples, indices, size, count=1)
        if upcoming := order.next_shard_start(step):  # 0 is the first shard of another epoch
            samples.prefetch(upcoming)
        return batch

    def batches() -> Iterator[Batch]:
        nonlocal total_weight, interrupted
        total_weight = 0.0
        steps = range(1, order.steps_per_epoch + 1)
        for batch in prefetch(load, steps, given_workers(config.loader)):
            heartbeat.beat(heartbeat.VALIDATING)
            stopping, weight = comm.all_reduce([sigterm.is_set(), batch.work.weight])
            if stopping:
                interrupted = True
                return
            total_weight += weight * engine.data_ranks / comm.size
            yield batch

    with oom_backoff.halve_on_oom(run, oom_backoff.VALIDATION, size):
        mean = forward_only.batch_mean(run.workload, engine, batches())
        sums = engine.evaluate(batch.with_tensors(mean) for batch in batches())
    if interrupted:
        return None
    means = {name: total / (total_weight or 1) for name, total in sums.items()}
    metrics = run.workload.final_measures(means)
    others = {f"validation/{name}": float(v) for name, v in metrics.items() if name != "loss"}
    if comm.rank == 0 and (finite := {n: v for n, v in others.items() if math.isfinite(v)}):
        records.send(records.Figures(finite))
    return metrics
