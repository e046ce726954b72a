"""Settings of `train` that don't suit each other.

This is no validator, because the job's size and its DeepSpeed config have a say too.
"""

from collections.abc import Iterator

from deepspeed_trainer.config.base import nearest_divisors
from deepspeed_trainer.config.chunks import Chunks
from deepspeed_trainer.config.train import Train

_HIGHEST_STAGE = {"tensor": 2, "sequence": 3, "pipeline": 1}  # of ZeRO


def conflicts(train: Train, ranks: int) -> Iterator[tuple[str, str]]:
    """Each field, and why."""
    if train.engine == "chunked":
        yield from train.chunks.conflicts(train.parallel, train.offload, train.optimizer)
        if train.compile:
            yield "compile", "can't be used with the chunked engine"
    elif train.chunks != Chunks():
        yield "chunks", "needs engine: chunked"
    stage, tensor, offload = train.zero_stage, train.parallel.tensor, train.offload
    whole = "the torch engine" if train.engine == "torch" else train.optimizer.name
    if train.engine == "torch" or train.optimizer.needs_whole_weights:
        parts = {"parallel.zero": stage, "parallel.tensor": tensor > 1}
        for field, used in (parts | {"offload": offload.least_stage}).items():
            if used:
                yield field, f"can't be used with {whole}, which needs whole weights"
    if stage < offload.least_stage:
        yield "offload", f"needs ZeRO stage {offload.least_stage}, not {stage}"
    if offload.uses_disk and not offload.path:
        yield "offload.path", "is needed for nvme"
    yield from _parallel_conflicts(train, ranks)
    for field, rate in (("startLr", train.schedule.start_lr), ("minLr", train.schedule.min_lr)):
        if (rate or 0) > train.optimizer.lr:
            yield f"schedule.{field}", f"must not be above optimizer.lr, {train.optimizer.lr}"
    if train.logging.histograms and not (train.logging.tensorboard or train.logging.wandb):
        yield "logging.histograms", "needs logging.tensorboard or logging.wandb"


def _parallel_conflicts(train: Train, ranks: int) -> Iterator[tuple[str, str]]:
    stage, splits, group = train.zero_stage, train.parallel.splits, train.parallel.shard_group_size
    for name, size in [*splits.items(), *([("shardGroupSize", group)] if group else [])]:
        if train.engine != "deepspeed":
            yield f"parallel.{name}", "needs the deepspeed engine"
        if ranks % size:
            problem = f"must divide the job's {ranks} rank(s), as {nearest_divisors(ranks, size)}"
            yield f"parallel.{name}", problem
    for split, ways in splits.items():
        if other := next(iter(splits.keys() - {split}), None):
            yield f"parallel.{split}", f"can't be used with parallel.{other}"
        if stage > _HIGHEST_STAGE[split]:
            yield f"parallel.{split}", f"can't be used with ZeRO stage {stage}"
        if unfit := train.workload.cannot_split(split, ways):
            yield f"parallel.{split}", unfit
    if group and stage < 3:
        yield "parallel.shardGroupSize", f"needs ZeRO stage 3, not {stage}"
    if "pipeline" in splits and train.offload.least_stage:
        yield "offload", "can't be used with parallel.pipeline"
    if "pipeline" in splits and train.optimizer.needs_whole_weights:
        yield "optimizer.name", "must be adamw or adam with parallel.pipeline"
