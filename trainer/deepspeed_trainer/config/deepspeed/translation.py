"""Translation of an ordinary DeepSpeed config for a `train` job.

A value that has an equivalent field in `train` moves there, unless it is "auto", and must agree
with any value that `train` already has. The rest is passed through to DeepSpeed unchanged.
"""

import copy
import dataclasses
import difflib
import math
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.config.base import flatten
from deepspeed_trainer.config.deepspeed import keys
from deepspeed_trainer.config.deepspeed.merge import ConfigError, Merge
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import is_stage_automatic


@dataclass(frozen=True)
class Translation:
    """A DeepSpeed config, split into the settings of `train` and those passed to DeepSpeed."""

    train: Train
    passthrough: dict[str, Any]
    unused: list[str]  # keys that have no effect, to warn the user about
    notices: dict[str, str] = dataclasses.field(default_factory=dict)  # by reason


def translate(train: Train, config: dict[str, Any], ranks: int) -> Translation:
    """Merge a DeepSpeed config into `train`.

    Raise ConfigError if it conflicts or is unsupported.
    """
    given = {field: value for field, value in train.as_given().items() if value != "auto"}
    merge = Merge(given, copy.deepcopy(config))
    if isinstance(merge.peek("optimizer"), dict):  # use DeepSpeed's defaults for omitted keys
        merge.default_if_absent("optimizer.params.weight_decay", "optimizer.weightDecay", 0.0)
        merge.default_if_absent("optimizer.params.lr", "optimizer.lr", 1e-3)
    accumulation_omitted = merge.peek("gradient_accumulation_steps") is None
    for key, field in keys.EQUIVALENT_FIELDS.items():
        merge.assign(key, field, merge.pop(key))
    notices = _merge_shard_groups(merge)
    _merge_optimizer(merge)
    _merge_precision(merge)
    _merge_schedule(merge)
    _merge_accumulation(merge, ranks, accumulation_omitted)

    unused = [key for key in keys.IGNORED_WITH_WARNING if merge.pop(key)]
    for key in keys.IGNORED:
        merge.pop(key)
    rest = _without_autos(merge.config)
    if unsupported := rest.keys() - set(keys.PASSTHROUGH):
        key = unsupported.pop()
        raise ConfigError(_unsupported_message(key, rest[key]))
    if not isinstance(rest.get("zero_optimization", {}), dict):
        raise ConfigError("zero_optimization must be an object")
    for key, value in flatten(rest.get("zero_optimization", {})):
        is_default_ratio = key == "offload_optimizer.ratio" and value == 1
        if not (keys.ZERO_PASSTHROUGH.fullmatch(key) or is_default_ratio):
            raise ConfigError(f"zero_optimization.{key} is not supported with spec.train")
    train = merge.train()
    if rest and is_stage_automatic(train):  # the passthrough keys may not suit another stage
        train = train.at_stage(train.zero_stage)
    if merge.peek("data_types.grad_accum_dtype") == "fp32" and train.zero_stage < 2:
        raise ConfigError("data_types.grad_accum_dtype: with train, fp32 needs ZeRO stage 2 or 3")
    return Translation(train, passthrough=rest, unused=unused, notices=notices)


def _merge_shard_groups(merge: Merge) -> dict[str, str]:
    """Translate MiCS and hpZ to `parallel.shardGroupSize`, and return notices by reason."""
    mics = "zero_optimization.mics_shard_size"
    hpz = "zero_optimization.zero_hpz_partition_size"
    merge.pop("zero_optimization.mics_hierarchical_params_gather")
    size = _pop_number(merge, mics)
    uses_mics = size is not None and size > 0  # -1 disables it
    if uses_mics:
        merge.assign(mics, "parallel.shardGroupSize", size)
    if merge.given("parallel.shardGroupSize"):
        merge.assign(hpz, "parallel.shardGroupSize", merge.pop(hpz))
    message = (
        f"DeepSpeed no longer has MiCS, so {mics} is taken as parallel.shardGroupSize: {size}. "
        "Gradients and optimizer state are still sharded over all ranks."
    )
    return {"MicsTranslated": message} if uses_mics else {}


def _merge_optimizer(merge: Merge) -> None:
    decoupled = merge.pop("optimizer.params.adam_w_mode")
    if (kind := merge.pop("optimizer.type")) is not None:
        name = _look_up("optimizer.type", kind, keys.OPTIMIZERS)
        plain = decoupled is False and kind.lower() == "adam"
        merge.assign("optimizer.type", "optimizer.name", "adam" if plain else name)
    if merge.peek("zero_optimization.cpu_offload") is True:  # the deprecated key
        merge.assign("zero_optimization.cpu_offload", "offload.optimizer", "cpu")
    merge.pop("zero_optimization.cpu_offload")


def _merge_precision(merge: Merge) -> None:
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    if all(merge.peek(key) != "auto" for key in switches):
        merge.default_if_absent("precision", "precision", "fp32")
    for key, precision in switches.items():
        enabled = merge.pop(key)
        if not isinstance(enabled, bool | None):
            raise ConfigError(f'{key} must be true, false or "auto"')
        if enabled:
            merge.assign(key, "precision", precision)
        elif enabled is False and merge.given("precision") == precision:
            raise merge.conflict(key, f"no {precision}", "precision")

    power = _pop_number(merge, "fp16.initial_scale_power")
    merge.assign(
        "fp16.min_loss_scale", "lossScale.minimum", merge.pop("fp16.min_loss_scale") or None
    )
    if fixed := _pop_number(merge, "fp16.loss_scale"):
        merge.assign("fp16.loss_scale", "lossScale.dynamic", False)
        merge.assign("fp16.loss_scale", "lossScale.initial", fixed)
    elif power is not None:
        merge.assign("fp16.initial_scale_power", "lossScale.initial", 2.0 ** min(power, 64))


def _merge_schedule(merge: Merge) -> None:
    if (kind := merge.pop("scheduler.type")) is None:
        return
    name = _look_up("scheduler.type", kind, keys.SCHEDULES)
    merge.assign("scheduler.type", "schedule.name", name)

    key = "scheduler.params.warmup_type"
    merge.default_if_absent(key, "schedule.warmupCurve", "logarithmic")
    if curve := merge.pop(key):
        merge.assign(key, "schedule.warmupCurve", _look_up(key, curve, keys.CURVES))

    key = "scheduler.params.warmup_num_steps"
    if merge.given("schedule.warmup") is None:
        merge.default_if_absent(key, "schedule.warmup", {"steps": 1000})
    if steps := merge.pop(key):
        merge.assign(key, "schedule.warmup", {"steps": steps})

    key = "scheduler.params.warmup_min_lr"
    min_lr = merge.pop(key)
    merge.assign(key, "schedule.startLr", min_lr)
    if name == "linear":  # WarmupDecayLR decays to the rate that it started from
        merge.assign(key, "schedule.minLr", min_lr or None)

    for parameter, field in (("warmup_min_ratio", "startLr"), ("cos_min_ratio", "minLr")):
        key = f"scheduler.params.{parameter}"
        if (ratio := _pop_number(merge, key)) is not None:
            merge.assign(key, f"schedule.{field}", ratio * merge.train().optimizer.lr)


def _merge_accumulation(merge: Merge, ranks: int, accumulation_omitted: bool) -> None:
    """Derive the global or the micro-batch size from the gradient accumulation steps."""
    key = "gradient_accumulation_steps"
    count = merge.pop(key)
    train = merge.train()
    if not isinstance(count, int | None) or (count is not None and count < 1):
        raise ConfigError(f"{key} must be a positive integer")
    data_ranks = max(1, ranks // train.parallel.model_parallel_size)
    if train.micro_batch_size and merge.given("globalBatchSize") is None:
        if count or (accumulation_omitted and merge.source("microBatchSize").startswith("train_")):
            merge.assign(key, "globalBatchSize", train.micro_batch_size * (count or 1) * data_ranks)
    elif count:
        per_rank = math.ceil(train.global_batch_size / data_ranks)
        size = train.micro_batch_size or math.ceil(per_rank / count)
        if math.ceil(per_rank / size) != count:
            raise ConfigError(
                f"{key} asks for {count}, but {merge.source('globalBatchSize')} "
                f"({train.global_batch_size}) on {data_ranks} rank(s), with "
                f"{merge.source('microBatchSize')} at {size}, makes {math.ceil(per_rank / size)}. "
                'Write "auto" here'
            )
        merge.assign(key, "microBatchSize", size)


def _pop_number(merge: Merge, key: str) -> float | None:
    value = merge.pop(key)
    if not isinstance(value, int | float | None):
        raise ConfigError(f"{key} must be a number")
    return value


def _look_up(key: str, value: Any, choices: dict[str, str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ConfigError(
            f"{key}: train does not support {value}. Use one of {', '.join(choices)}, or remove "
            "this section and set it in spec.train"
        )
    return choices[value.lower()]


def _unsupported_message(key: str, value: Any) -> str:
    """Return the error message for an unsupported key."""
    sections = {
        path.partition(".")[0] for path in (*keys.EQUIVALENT_FIELDS, *keys.PASSTHROUGH, "bf16")
    }
    close = difflib.get_close_matches(key, {*sections, "gradient_accumulation_steps"}, 1)
    while key.partition(".")[0] in sections and isinstance(value, dict):
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
        close = []
    hint = f"; did you mean {close[0]}?" if close and close[0] != key else ""
    return f"{key} is not supported with spec.train{hint}"


def _without_autos(config: dict[str, Any]) -> dict[str, Any]:
    """Remove "auto" values, which the engine fills in, and the sections that end up empty."""
    inner = {k: _without_autos(v) if isinstance(v, dict) else v for k, v in config.items()}
    return {key: value for key, value in inner.items() if value not in ("auto", {}, None)}
