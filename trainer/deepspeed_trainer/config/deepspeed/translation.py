"""Translation of an ordinary DeepSpeed config for a `train` job.

A value that has an equivalent field in `train` moves there, unless it is "auto", and must agree
with any value that `train` already has. Tuning settings are passed to DeepSpeed unchanged, and
any other key must be a comment, or at its default.
"""

import dataclasses
import difflib
import json
import math
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.config.deepspeed import keys, schema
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
    merge = Merge(given, _modernized(schema.without_comments(config)))
    if isinstance(merge.peek("optimizer"), dict):  # use DeepSpeed's defaults for omitted keys
        merge.default_if_absent("optimizer.params.weight_decay", "optimizer.weightDecay", 0.0)
        merge.default_if_absent("optimizer.params.lr", "optimizer.lr", 1e-3)
    accumulation_omitted = merge.peek("gradient_accumulation_steps") is None
    for key, field in keys.EQUIVALENT_FIELDS.items():
        merge.assign(key, field, merge.pop(key))
    tensor = "tensor_parallel.autotp_size"
    merge.assign(tensor, "parallel.tensor", merge.pop(tensor) or None)  # 0 disables it
    notices = _merge_shard_groups(merge)
    _merge_optimizer(merge)
    _merge_precision(merge)
    _merge_schedule(merge)
    _merge_accumulation(merge, ranks, accumulation_omitted)

    unused = [key for key in keys.IGNORED_WITH_WARNING if schema.has_effect(key, merge.pop(key))]
    rest = _passthrough(merge.config)
    train = merge.train()
    if rest and is_stage_automatic(train):  # the passthrough keys may not suit another stage
        train = train.at_stage(train.zero_stage)
    if merge.peek("data_types.grad_accum_dtype") == "fp32" and train.zero_stage < 2:
        raise ConfigError("data_types.grad_accum_dtype: with train, fp32 needs ZeRO stage 2 or 3")
    return Translation(train, passthrough=rest, unused=unused, notices=notices)


def _modernized(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrite the old forms of sections that DeepSpeed still reads."""
    if isinstance(old := config.get("bfloat16"), dict) and "bf16" not in config:
        config["bf16"], config["bfloat16"] = old, None
    if isinstance(enabled := config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(enabled)}
    return config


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
    for key, field in keys.CPU_OFFLOADS.items():
        if merge.pop(key) is True:
            merge.assign(key, field, "cpu")


def _merge_precision(merge: Merge) -> None:
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    if all(merge.peek(key) != "auto" for key in switches):
        merge.default_if_absent("precision", "precision", "fp32")
    _merge_optimizer_precision(merge)
    for key, precision in switches.items():
        enabled = _pop_switch(merge, key)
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


def _merge_optimizer_precision(merge: Merge) -> None:
    weights, states = keys.BF16_STATE
    has_weights, has_states = (_pop_switch(merge, key) for key in keys.BF16_STATE)
    if has_states and not has_weights:
        raise ConfigError(f"{states} needs {weights}: true")
    if has_weights and not has_states:
        raise ConfigError(
            f"{weights} needs {states}: true. DeepSpeed keeps fp32 state for bf16 weights only "
            "with its own CPU optimizer, which train does not use"
        )
    if has_weights:
        merge.assign(weights, "precision", "bf16")
        merge.assign(weights, "optimizerPrecision", "bf16")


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


def _pop_switch(merge: Merge, key: str) -> bool | None:
    value = merge.pop(key)
    if not isinstance(value, bool | None):
        raise ConfigError(f'{key} must be true, false or "auto"')
    return value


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


def _passthrough(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the keys to pass to DeepSpeed. Raise ConfigError if any other has an effect.

    "auto" values are left out, because the engine fills them in.
    """
    passed = {}
    for name, value in section.items():
        key = schema.canonical(prefix + name)
        if "." in name:
            raise ConfigError(f"{key} must be written as nested objects, or DeepSpeed ignores it")
        is_passed = keys.PASSTHROUGH.fullmatch(key)
        if key in keys.IGNORED or not (is_passed or schema.has_effect(key, value)):
            continue
        if isinstance(value, dict) and (is_passed or schema.is_section(key)):
            value = _passthrough(value, f"{key}.")
        elif not is_passed or (schema.is_section(key) and schema.has_effect(key, value)):
            raise ConfigError(_unsupported_message(key))
        if value not in ("auto", {}, None):
            passed[name] = value
    return passed


def _unsupported_message(key: str) -> str:
    """Return the error message for an unsupported key."""
    message = f"{key} is not supported with spec.train"
    if key in schema.DEFAULTS:
        return f"{message}, except at its default, {json.dumps(schema.DEFAULTS[key])}"
    if schema.is_section(key):
        return f"{key} must be an object"
    if key in schema.REMOVED:
        return f"{message}, and DeepSpeed has removed it"
    parent, dot, name = key.rpartition(".")
    siblings = {
        known.removeprefix(parent + dot).partition(".")[0]
        for known in (*schema.DEFAULTS, *schema.ALIASES)
        if known.startswith(parent + dot)
    }
    close = difflib.get_close_matches(name, siblings, 1, cutoff=0.75)
    hint = f"; did you mean {close[0]}?" if close else ". Remove it"
    return f"{message}, and is no key of DeepSpeed {schema.VERSION}{hint}"
