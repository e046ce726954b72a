"""Validation. It counts each sample once, on any number of ranks."""

from collections.abc import Callable, Iterator

from deepspeed_trainer.config.watching import Validation
from deepspeed_trainer.contracts import Batch, Engine
from deepspeed_trainer.data.loader import ahead, micro_batches
from deepspeed_trainer.data.sampling import SampleOrder
from deepspeed_trainer.training.budget import Budget, Position
from deepspeed_trainer.training.oom_backoff import shrinking
from deepspeed_trainer.training.run import Run
from dsjob_runtime.rank import heartbeat


def is_due(config: Validation, budget: Budget, since: Position, now: Position) -> bool:
    part, dense = budget.whole.part(now), config.dense
    at_an_end = dense and (part <= dense.first or part >= 1 - dense.last)
    intervals = [config.every, *([dense.every] if dense and at_an_end else [])]
    return any(budget.length(every).is_due(since, now) for every in intervals)


def validate(run: Run, engine: Engine, stopping: Callable[[], bool]) -> dict[str, float] | None:
    """The mean of each measure, or None if the job was asked to stop meanwhile."""
    config, samples, world = run.config, run.validation, run.world
    assert samples is not None
    size = (config.validation or Validation()).batch_size or config.micro_batches(world.size)[0]
    stride = size * engine.data_ranks
    weight, stopped = 0.0, False
    order = SampleOrder(len(samples), stride, None, stretches=samples.stretches())

    def numbered(number: int) -> Batch:
        share = order.share(number, engine.data_rank, engine.data_ranks)
        (batch,) = micro_batches(samples, share, size, 1)
        if coming := order.next_stretch(number):  # not the first again
            samples.prefetch(coming)
        return batch

    def batches() -> Iterator[Batch]:
        nonlocal weight, stopped
        for batch in ahead(numbered, range(1, order.steps_per_epoch + 1), config.loader.workers):
            heartbeat.beat(heartbeat.VALIDATING)
            stop_requests, batch_weight = world.sum([stopping(), batch.work.weight])
            if stopped := bool(stop_requests):
                return
            weight += batch_weight * engine.data_ranks / world.size
            yield batch

    with shrinking(run.folder.cache, size, validating=True):
        sums = engine.evaluate(batches())
    if stopped:
        return None
    return run.workload.final_measures(
        {name: total / (weight or 1) for name, total in sums.items()}
    )
