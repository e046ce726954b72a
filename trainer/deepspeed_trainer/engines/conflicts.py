"""Settings of `train` that cannot be combined.

This is not a pydantic validator, because it also depends on the job's size and DeepSpeed config.
"""

from collections.abc import Iterator

from deepspeed_trainer.config.base import nearest_divisors
from deepspeed_trainer.config.parallel import Parallel
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.registry import ENGINE_SECTIONS, ENGINES
from deepspeed_trainer.engines.spec import Conflict

_MAX_ZERO_STAGE = {"tensor": 2, "sequence": 3, "pipeline": 1}
_PARALLEL_WITH_MUON = ("zero", "sequence", "partition", "shard_group_size")
_GPT_ONLY_LORA = ("dora", "experts", "modules_to_save")


def conflicts(train: Train, ranks: int) -> Iterator[Conflict]:
    """Yield each conflicting field of a job on `ranks` ranks, with the reason."""
    yield from ENGINES[train.engine].conflicts(train)
    for section, engine in ENGINE_SECTIONS.items():
        is_changed = getattr(train, section) != Train.model_fields[section].default
        if is_changed and train.engine != engine:
            yield section, f"needs engine: {engine}"
    yield from _sharding_conflicts(train)
    yield from _parallel_conflicts(train, ranks)
    if train.compile and train.gpt and train.gpt.load_balancing:
        yield "gpt.loadBalancing", "can't be used with compile"
    if train.parallel.expert > 1:
        yield from _expert_conflicts(train)
    if train.activation_checkpointing_policy == "selective":
        yield from _selective_conflicts(train)
    if train.optimizer_precision == "bf16":
        yield from _bf16_optimizer_conflicts(train)
    if train.gpt and train.gpt.model.quantization:
        yield from _quantization_conflicts(train)
    for field in train.vlm.lora.changed(*_GPT_ONLY_LORA) if train.vlm and train.vlm.lora else ():
        yield f"vlm.lora.{field}", "is only supported for gpt"
    if train.optimizer.name == "muon":
        yield from _muon_conflicts(train)
    yield from _decay_conflicts(train)
    for field, rate in (("startLr", train.schedule.start_lr), ("minLr", train.schedule.min_lr)):
        if (rate or 0) > train.optimizer.lr:
            yield f"schedule.{field}", f"must not be above optimizer.lr, {train.optimizer.lr}"
    if train.logging.histograms and not (train.logging.tensorboard or train.logging.wandb):
        yield "logging.histograms", "needs logging.tensorboard or logging.wandb"


def _sharding_conflicts(train: Train) -> Iterator[Conflict]:
    stage, offload = train.zero_stage, train.offload
    replicates = ENGINES[train.engine].replicates_state
    if replicates or train.optimizer.needs_unsharded_weights:
        cause = f"the {train.engine} engine" if replicates else train.optimizer.name
        shards_weights = {
            "parallel.zero": stage > 0,
            "parallel.tensor": train.parallel.tensor > 1,
            "offload": offload.min_zero_stage > 0,
        }
        for field, is_used in shards_weights.items():
            if is_used:
                yield field, f"can't be used with {cause}, which needs unsharded weights"
    if stage < offload.min_zero_stage:
        yield "offload", f"needs ZeRO stage {offload.min_zero_stage}, not {stage}"
    if offload.uses_disk and not offload.path:
        yield "offload.path", "is required for nvme"


def _selective_conflicts(train: Train) -> Iterator[Conflict]:
    unmet = {
        "needs activationCheckpointing: true": not train.activation_checkpointing,
        f"can't be used with the {train.engine} engine, which could not offload what it keeps": (
            ENGINES[train.engine].manages_memory
        ),
        "can't be used with gpt.mlpTiles, because it would keep the activations of every tile": (
            bool(train.gpt and train.gpt.mlp_tiles > 1)
        ),
    }
    for problem in filter(unmet.get, unmet):
        yield "activationCheckpointingPolicy", f"selective {problem}"


def _expert_conflicts(train: Train) -> Iterator[Conflict]:
    unmet = {
        "needs a gpt.model.pretrained with experts": not (train.gpt and train.gpt.model.pretrained),
        "needs ZeRO stage 1 or 2": train.zero_stage not in (1, 2),
        "can't be used with gpt.lora": bool(train.gpt and train.gpt.lora),
        "can't be used with another kind of model parallelism": bool(train.parallel.splits),
        "can't be used with offload": train.offload.min_zero_stage > 0,
        "can't be used with compile": bool(train.compile),
        "needs optimizer.name: adamw or adam": train.optimizer.name not in ("adamw", "adam"),
    }
    for problem in filter(unmet.get, unmet):
        yield "parallel.expert", problem


def _bf16_optimizer_conflicts(train: Train) -> Iterator[Conflict]:
    unmet = {
        "needs engine: deepspeed": train.engine != "deepspeed",
        "needs precision: bf16": train.precision != "bf16",
        "needs ZeRO stage 1, 2 or 3": train.zero_stage == 0,
        "can't be used with parallel.pipeline": train.parallel.pipeline > 1,
        # DeepSpeed allows that only with its own CPU optimizer, which needs a compiler.
        "can't be used with offload.optimizer": train.offload.optimizer != "none",
    }
    for problem in filter(unmet.get, unmet):
        yield "optimizerPrecision", f"bf16 (DeepSpeed's bf16_master_weights_and_grads) {problem}"


def _quantization_conflicts(train: Train) -> Iterator[Conflict]:
    unmet = {
        "needs gpt.lora, because quantized weights are frozen": not (train.gpt and train.gpt.lora),
        "can't be used with initFrom. Set gpt.model.pretrained to the export": train.init_from,
        # Both keep all weights in buffers of one floating-point type.
        f"can't be used with the {train.engine} engine": ENGINES[train.engine].manages_memory,
        "can't be used with offload.parameters": train.offload.parameters != "none",
    }
    for problem in filter(unmet.get, unmet):
        yield "gpt.model.quantization", problem


def _muon_conflicts(train: Train) -> Iterator[Conflict]:
    splits_weights = (field for field in Parallel.model_fields if field not in _PARALLEL_WITH_MUON)
    is_used = {
        f"the {train.engine} engine": ENGINES[train.engine].manages_memory,
        "offload": train.offload.min_zero_stage > 0,
        "optimizerPrecision: bf16": train.optimizer_precision == "bf16",
        "schedule.peakMomentum": train.schedule.peak_momentum is not None,
        **{f"parallel.{field}": True for field in train.parallel.changed(*splits_weights)},
    }
    for setting in filter(is_used.get, is_used):
        yield "optimizer.name", f"muon can't be used with {setting}"


def _decay_conflicts(train: Train) -> Iterator[Conflict]:
    schedule = train.schedule
    if schedule.name != "wsd":
        for field in schedule.changed("decay", "decay_curve"):
            yield f"schedule.{field}", "is only for wsd"
    elif schedule.decay and not schedule.decay.fraction:
        # How many steps fit in a time is unknown, so the decay's start would be too.
        end, field = (schedule.horizon, "horizon") if schedule.horizon else (train.stop, "stop")
        wanted, given = (
            {"time" if unit == "time" else "steps or epochs" for unit in span.as_json()}
            for span in (end, schedule.decay)
        )
        if given != wanted:
            units = " and also ".join(sorted(wanted))
            yield "schedule.decay", f"must give a fraction, or {units}, to match {field}"


def _parallel_conflicts(train: Train, ranks: int) -> Iterator[Conflict]:
    stage, splits, group = train.zero_stage, train.parallel.splits, train.parallel.shard_group_size
    group_sizes: list[tuple[str, int]] = list(splits.items())
    if group:
        group_sizes.append(("shardGroupSize", group))
    if train.parallel.expert > 1:
        group_sizes.append(("expert", train.parallel.expert))
    capable = [spec.name for spec in ENGINES.values() if spec.supports_model_parallelism]
    for name, size in group_sizes:
        if train.engine not in capable:
            yield f"parallel.{name}", f"needs the {' or '.join(capable)} engine"
        if ranks % size:
            problem = f"must divide the job's {ranks} rank(s), as {nearest_divisors(ranks, size)}"
            yield f"parallel.{name}", problem
    for split, size in splits.items():
        if other := next(iter(splits.keys() - {split}), None):
            yield f"parallel.{split}", f"can't be used with parallel.{other}"
        if stage > _MAX_ZERO_STAGE[split]:
            yield f"parallel.{split}", f"can't be used with ZeRO stage {stage}"
        if reason := train.workload.parallelism_error(split, size):
            yield f"parallel.{split}", reason
    if group and stage < 3:
        yield "parallel.shardGroupSize", f"needs ZeRO stage 3, not {stage}"
    if "pipeline" in splits and train.offload.min_zero_stage:
        yield "offload", "can't be used with parallel.pipeline"
    if "pipeline" in splits and train.optimizer.needs_unsharded_weights:
        yield "optimizer.name", "must be adamw or adam with parallel.pipeline"
