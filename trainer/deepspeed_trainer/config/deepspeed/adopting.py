"""Reading an ordinary DeepSpeed config for a `train` job.

A value that `train` has a field for moves there, unless it is "auto", and must agree with what
`train` says itself. The rest goes to DeepSpeed as it is.
"""

import copy
import dataclasses
import difflib
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.config.base import leaves
from deepspeed_trainer.config.deepspeed import keys
from deepspeed_trainer.config.deepspeed.merge import ConfigError, Merge
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.zero import is_left_open


@dataclass(frozen=True)
class Adopted:
    train: Train
    passed_on: dict[str, Any]
    unused: list[str]  # keys that the user should be told have no effect
    notices: dict[str, str] = dataclasses.field(default_factory=dict)  # by reason


def adopt(train: Train, config: dict[str, Any], ranks: int) -> Adopted:
    given = {field: value for field, value in train.as_given().items() if value != "auto"}
    merge = Merge(given, copy.deepcopy(config))
    if isinstance(merge.peek("optimizer"), dict):  # where these are left out, DeepSpeed's defaults
        merge.suggest_unless("optimizer.params.weight_decay", "optimizer.weightDecay", 0.0)
        merge.suggest_unless("optimizer.params.lr", "optimizer.lr", 1e-3)
    one_micro_batch = merge.peek("gradient_accumulation_steps") is None
    for key, field in keys.SAME_MEANING.items():
        merge.claim(key, field, merge.take(key))
    notices = _shard_groups(merge)
    _optimizer(merge)
    _precision(merge)
    _schedule(merge)
    _accumulation(merge, ranks, one_micro_batch)

    unused = [key for key in keys.NO_EFFECT if merge.take(key)]
    for key in keys.HARMLESS:
        merge.take(key)
    rest = _without_autos(merge.config)
    for key in rest.keys() - set(keys.PASSED_ON):
        raise ConfigError(_unknown(key, rest[key]))
    if not isinstance(rest.get("zero_optimization", {}), dict):
        raise ConfigError("zero_optimization must be an object")
    for key, value in leaves(rest.get("zero_optimization", {})):
        if not keys.ZERO_PASSED_ON.fullmatch(key) and (key, value) != (
            "offload_optimizer.ratio",
            1,
        ):
            raise ConfigError(f"zero_optimization.{key} is not a setting that train can use")
    train = merge.train()
    if rest and is_left_open(train):  # what is passed on may not suit another stage
        train = train.at_stage(train.zero_stage)
    if merge.peek("data_types.grad_accum_dtype") == "fp32" and train.zero_stage < 2:
        raise ConfigError("data_types.grad_accum_dtype: with train, fp32 needs ZeRO stage 2 or 3")
    return Adopted(train, rest, unused, notices)


def _shard_groups(merge: Merge) -> dict[str, str]:
    mics, hpz = (
        f"zero_optimization.{key}" for key in ("mics_shard_size", "zero_hpz_partition_size")
    )
    merge.take("zero_optimization.mics_hierarchical_params_gather")
    size = _number(merge, mics)
    if is_mics := size is not None and size > 0:  # -1 turns it off
        merge.claim(mics, "parallel.shardGroupSize", size)
    if merge.given("parallel.shardGroupSize"):
        merge.claim(hpz, "parallel.shardGroupSize", merge.take(hpz))
    message = (
        f"DeepSpeed no longer has MiCS, so {mics} is taken as parallel.shardGroupSize: {size}. "
        "Gradients and the optimizer's state are still sharded over all ranks."
    )
    return {"MicsTranslated": message} if is_mics else {}


def _optimizer(merge: Merge) -> None:
    decoupled = merge.take("optimizer.params.adam_w_mode")
    if (kind := merge.take("optimizer.type")) is not None:
        name = _choice("optimizer.type", kind, keys.OPTIMIZERS)
        plain = decoupled is False and kind.lower() == "adam"
        merge.claim("optimizer.type", "optimizer.name", "adam" if plain else name)
    if merge.peek("zero_optimization.cpu_offload") is True:  # the older spelling
        merge.claim("zero_optimization.cpu_offload", "offload.optimizer", "cpu")
    merge.take("zero_optimization.cpu_offload")


def _precision(merge: Merge) -> None:
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    if all(merge.peek(key) != "auto" for key in switches):
        merge.suggest_unless("precision", "precision", "fp32")
    for key, precision in switches.items():
        enabled = merge.take(key)
        if not isinstance(enabled, bool | None):
            raise ConfigError(f'{key} must be true, false or "auto"')
        if enabled:
            merge.claim(key, "precision", precision)
        elif enabled is False and merge.given("precision") == precision:
            raise merge.contradiction(key, f"no {precision}", "precision")

    power = _number(merge, "fp16.initial_scale_power")
    merge.claim(
        "fp16.min_loss_scale", "lossScale.minimum", merge.take("fp16.min_loss_scale") or None
    )
    if fixed := _number(merge, "fp16.loss_scale"):
        merge.claim("fp16.loss_scale", "lossScale.dynamic", False)
        merge.claim("fp16.loss_scale", "lossScale.initial", fixed)
    elif power is not None:
        merge.claim("fp16.initial_scale_power", "lossScale.initial", 2.0 ** min(power, 64))


def _schedule(merge: Merge) -> None:
    if (kind := merge.take("scheduler.type")) is None:
        return
    name, prefix = _choice("scheduler.type", kind, keys.SCHEDULES), "scheduler.params."
    merge.claim("scheduler.type", "schedule.name", name)
    merge.suggest_unless(prefix + "warmup_type", "schedule.warmupCurve", "logarithmic")
    if curve := merge.take(key := prefix + "warmup_type"):
        merge.claim(key, "schedule.warmupCurve", _choice(key, curve, keys.CURVES))
    if merge.given("schedule.warmup") is None:
        merge.suggest_unless(prefix + "warmup_num_steps", "schedule.warmup", {"steps": 1000})
    if steps := merge.take(key := prefix + "warmup_num_steps"):
        merge.claim(key, "schedule.warmup", {"steps": steps})
    lowest = merge.take(key := prefix + "warmup_min_lr")
    merge.claim(key, "schedule.startLr", lowest)
    if name == "linear":  # it falls to where it began
        merge.claim(key, "schedule.minLr", lowest or None)
    for key, field in (("warmup_min_ratio", "startLr"), ("cos_min_ratio", "minLr")):
        if (ratio := _number(merge, prefix + key)) is not None:
            merge.claim(prefix + key, f"schedule.{field}", ratio * merge.train().optimizer.lr)


def _accumulation(merge: Merge, ranks: int, one_by_default: bool) -> None:
    """Of the batch, the micro-batch and their number, any two give the third."""
    key = "gradient_accumulation_steps"
    count, train = merge.take(key), merge.train()
    if not isinstance(count, int | None) or (count is not None and count < 1):
        raise ConfigError(f"{key} must be a whole number above 0")
    shares = max(1, ranks // train.parallel.copies)
    if train.micro_batch_size and merge.given("globalBatchSize") is None:
        if count or (one_by_default and merge.source("microBatchSize").startswith("train_")):
            merge.claim(key, "globalBatchSize", train.micro_batch_size * (count or 1) * shares)
    elif count:
        share = -(-train.global_batch_size // shares)
        size = train.micro_batch_size or -(-share // count)
        if -(-share // size) != count:
            raise ConfigError(
                f"{key} asks for {count}, but {merge.source('globalBatchSize')} "
                f"({train.global_batch_size}) on {shares} rank(s), with "
                f"{merge.source('microBatchSize')} at {size}, makes {-(-share // size)}. "
                'Write "auto" here'
            )
        merge.claim(key, "microBatchSize", size)


def _number(merge: Merge, key: str) -> float | None:
    value = merge.take(key)
    if not isinstance(value, int | float | None):
        raise ConfigError(f"{key} must be a number")
    return value


def _choice(key: str, value: Any, choices: dict[str, str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ConfigError(
            f"{key}: train has no {value}. Use one of {', '.join(choices)}, or remove this "
            "section and say it in spec.train"
        )
    return choices[value.lower()]


def _unknown(key: str, value: Any) -> str:
    sections = {path.partition(".")[0] for path in (*keys.SAME_MEANING, *keys.PASSED_ON, "bf16")}
    close = difflib.get_close_matches(key, {*sections, "gradient_accumulation_steps"}, 1)
    while key.partition(".")[0] in sections and isinstance(value, dict):
        name, value = next(iter(value.items()))
        key, close = f"{key}.{name}", []
    return f"{key} is not a setting that train can use" + "".join(
        f"; did you mean {name}?" for name in close if name != key
    )


def _without_autos(config: dict[str, Any]) -> dict[str, Any]:
    """The engine fills what is absent. Sections that end up empty go too."""
    inner = {k: _without_autos(v) if isinstance(v, dict) else v for k, v in config.items()}
    return {key: value for key, value in inner.items() if value not in ("auto", {}, None)}
