"""Reading an ordinary DeepSpeed config for a `train` job.

A value that `train` has a field for moves there, unless it is "auto", and must agree with what
`train` says itself. The rest goes to DeepSpeed as it is.
"""

import copy
import difflib
from dataclasses import dataclass
from typing import Any

from deepspeed_trainer.config.deepspeed.merge import ConfigError, Merge
from deepspeed_trainer.config.train import Train

_SAME_MEANING = {
    "train_batch_size": "globalBatchSize",
    "train_micro_batch_size_per_gpu": "microBatchSize",
    "gradient_clipping": "optimizer.gradientClipping",
    "deterministic_mode": "deterministic",
    "optimizer.params.lr": "optimizer.lr",
    "optimizer.params.betas": "optimizer.betas",
    "optimizer.params.eps": "optimizer.eps",
    "optimizer.params.weight_decay": "optimizer.weightDecay",
    "optimizer.params.min_coeff": "optimizer.minTrust",
    "optimizer.params.max_coeff": "optimizer.maxTrust",
    "optimizer.params.bias_correction": "optimizer.biasCorrection",
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.total_num_steps": "schedule.horizon.steps",
    "fp16.loss_scale_window": "lossScale.window",
    "fp16.hysteresis": "lossScale.hysteresis",
    "tensor_parallel.autotp_size": "parallel.tensor",
    "zero_optimization.stage": "parallel.zero",
    "zero_optimization.offload_optimizer.device": "offload.optimizer",
    "zero_optimization.offload_optimizer.nvme_path": "offload.path",
    "zero_optimization.offload_param.device": "offload.parameters",
    "zero_optimization.offload_param.nvme_path": "offload.path",
}
_OPTIMIZERS = {"adamw": "adamw", "adam": "adamw", "lamb": "lamb"}  # its Adam decouples the decay
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_CURVES = {"log": "logarithmic", "linear": "linear"}
_PASSED_ON = (
    "aio",
    "comms_logger",
    "communication_data_type",
    "data_types",
    "disable_allgather",
    "dump_state",
    "flops_profiler",
    "gradient_predivide_factor",
    "memory_breakdown",
    "prescale_gradients",
    "wall_clock_breakdown",
    "zero_optimization",
)
# These choose a kernel or quiet a check, and the trainer makes those choices itself.
_HARMLESS = (
    "fp16.auto_cast",
    "optimizer.legacy_fusion",
    "optimizer.params.torch_adam",
    "steps_per_print",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
)
# These are for a script's own code, or for work that `train` does in its own way.
_NO_EFFECT = (
    "activation_checkpointing",
    "checkpoint",
    "comet",
    "csv_monitor",
    "fp16.consecutive_hysteresis",
    "sparse_attention",
    "tensorboard",
    "wandb",
    "zero_optimization.offload_optimizer.pipeline_read",
    "zero_optimization.offload_optimizer.pipeline_write",
)


@dataclass(frozen=True)
class Adopted:
    train: Train
    passed_on: dict[str, Any]
    unused: list[str]  # keys that the user should be told have no effect


def adopt(train: Train, config: dict[str, Any], ranks: int) -> Adopted:
    given = {field: value for field, value in train.as_given().items() if value != "auto"}
    merge = Merge(given, copy.deepcopy(config))
    if isinstance(merge.peek("optimizer"), dict):  # where these are left out, DeepSpeed's defaults
        merge.suggest_unless("optimizer.params.weight_decay", "optimizer.weightDecay", 0.0)
        merge.suggest_unless("optimizer.params.lr", "optimizer.lr", 1e-3)
    one_micro_batch = merge.peek("gradient_accumulation_steps") is None
    for key, field in _SAME_MEANING.items():
        merge.claim(key, field, merge.take(key))
    _optimizer(merge)
    _precision(merge)
    _schedule(merge)
    _accumulation(merge, ranks, one_micro_batch)

    unused = [key for key in _NO_EFFECT if merge.take(key)]
    for key in _HARMLESS:
        merge.take(key)
    rest = _without_autos(merge.config)
    for key in rest.keys() - set(_PASSED_ON):
        raise ConfigError(_unknown(key, rest[key]))
    if not isinstance(rest.get("zero_optimization", {}), dict):
        raise ConfigError("zero_optimization must be an object")
    return Adopted(merge.train(), rest, unused)


def _optimizer(merge: Merge) -> None:
    decoupled = merge.take("optimizer.params.adam_w_mode")
    if (kind := merge.take("optimizer.type")) is not None:
        name = _choice("optimizer.type", kind, _OPTIMIZERS)
        plain = decoupled is False and kind.lower() == "adam"
        merge.claim("optimizer.type", "optimizer.name", "adam" if plain else name)
    if merge.peek("zero_optimization.cpu_offload") is True:  # the older spelling
        merge.claim("zero_optimization.cpu_offload", "offload.optimizer", "cpu")
    merge.take("zero_optimization.cpu_offload")


def _precision(merge: Merge) -> None:
    keys = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    if all(merge.peek(key) != "auto" for key in keys):
        merge.suggest_unless("precision", "precision", "fp32")
    for key, precision in keys.items():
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
    name, prefix = _choice("scheduler.type", kind, _SCHEDULES), "scheduler.params."
    merge.claim("scheduler.type", "schedule.name", name)
    merge.suggest_unless(prefix + "warmup_type", "schedule.warmupCurve", "logarithmic")
    if curve := merge.take(key := prefix + "warmup_type"):
        merge.claim(key, "schedule.warmupCurve", _choice(key, curve, _CURVES))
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
    shares = max(1, ranks // train.parallel.tensor)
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
    sections = {path.partition(".")[0] for path in (*_SAME_MEANING, *_PASSED_ON, "bf16")}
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
