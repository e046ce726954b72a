"""Print config/deepspeed/schema.json from the installed DeepSpeed, for `make generate`.

The operator validates DeepSpeed configs, and can't import DeepSpeed to ask for its defaults.
"""

import contextlib
import dataclasses
import inspect
import json
import sys
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel

# DeepSpeed reads these keys with no model. Its constants hold each one's name and default.
_CONSTANTS = {
    "": """COMMUNICATION_DATA_TYPE DATALOADER_DROP_LAST DISABLE_ALLGATHER DISABLE_PYTHON_GC
        DUMP_STATE GRADIENT_ACCUMULATION_STEPS GRADIENT_ALLREDUCE_OP GRADIENT_CLIPPING
        GRADIENT_PREDIVIDE_FACTOR LOG_LEVEL MANAGED_GRADIENT_ACCUMULATION MEMORY_BREAKDOWN
        PRESCALE_GRADIENTS SEQ_PARALLEL_COMMUNICATION_DATA_TYPE STEPS_PER_PRINT TRAIN_BATCH_SIZE
        TRAIN_MICRO_BATCH_SIZE_PER_GPU USE_DATA_BEFORE_EXPERT_PARALLEL VOCABULARY_SIZE
        WALL_CLOCK_BREAKDOWN ZERO_ALLOW_UNTESTED_OPTIMIZER ZERO_FORCE_DS_CPU_OPTIMIZER""",
    "checkpoint.": "LOAD_UNIVERSAL_CHECKPOINT USE_NODE_LOCAL_STORAGE_CHECKPOINT",
    "checkpoint.parallel_write.": "CHECKPOINT_PARALLEL_WRITE_PIPELINE_STAGE",
    "data_types.": "BUFFER_DTYPE GRAD_ACCUM_DTYPE KEEP_IN_FP32_MODULES PARAM_DTYPE",
    "optimizer.": "LEGACY_FUSION",
    "torch_autocast.": "TORCH_AUTOCAST_ENABLED",
}
# Any other optional section turns a feature on by its presence, even with only defaults in it.
_OFF_BY_DEFAULT = ("offload_optimizer", "offload_param")


def as_json() -> str:
    """Return each key's default, the keys' aliases, and the keys that DeepSpeed has removed."""
    with contextlib.redirect_stdout(sys.stderr):  # DeepSpeed logs to stdout
        from deepspeed_trainer.engines.deepspeed.library import deepspeed

    defaults: dict[str, Any] = {}
    aliases = {}
    for prefix, section in _sections(deepspeed):
        for key, default, alias in _keys(section, prefix):
            defaults.setdefault(key, default)
            if alias:
                aliases[alias] = key
    config = deepspeed.runtime.config
    zero = (f"zero_optimization.{key}" for key in config._REMOVED_ZERO_CONFIG_KEYS)
    schema = {
        "version": deepspeed.__version__,
        "defaults": defaults,
        "aliases": aliases,
        "removed": sorted([*config._REMOVED_TOP_LEVEL_CONFIG_KEYS, *zero]),
    }
    return json.dumps(schema, indent=1, sort_keys=True, default=str) + "\n"


def _sections(deepspeed: Any) -> Iterator[tuple[str, Any]]:
    """Yield each section's prefix, with its model or its default values."""
    import torch

    constants = deepspeed.runtime.constants
    for prefix, names in _CONSTANTS.items():
        pairs = ((name, f"{name}_DEFAULT") for name in names.split())
        yield prefix, {getattr(constants, key): getattr(constants, value) for key, value in pairs}

    parsed = deepspeed.DeepSpeedConfig({"train_batch_size": 1 << 20})
    yield from {
        "": parsed.monitor_config,
        "activation_checkpointing.": vars(parsed.activation_checkpointing_config),
        "aio.": parsed.aio_config,
        "autotuning.": vars(parsed.autotuning_config),
        "bf16.": parsed.bfloat16_config,
        "checkpoint.": parsed.checkpoint_config,
        "comms_logger.": parsed.comms_config.comms_logger,
        "compile.": parsed.compile_config,
        "data_efficiency.": parsed.data_efficiency_config,
        "datastates.": vars(parsed.datastates_config),
        "expert_parallel.": dataclasses.asdict(parsed.expert_parallel_config),
        "flops_profiler.": vars(parsed.flops_profiler_config),
        "fp16.": parsed.float16_config,
        "hybrid_engine.": parsed.hybrid_engine,
        "pipeline.": parsed.pipeline,
        "quantization.": parsed.quantization_config,
        "tensor_parallel.": parsed.tensor_parallel_config,
        "timers.throughput.": parsed.timers_config,
        "zero_optimization.": parsed.zero_config,
    }.items()
    yield "", {"deterministic_mode": parsed.deterministic_mode, "sequence_parallel_size": 1}

    # `params` are the keyword arguments of the class that DeepSpeed picks.
    adam, schedules = deepspeed.ops.adam, deepspeed.runtime.lr_schedules
    classes = {
        "optimizer": (
            adam.FusedAdam,
            adam.DeepSpeedCPUAdam,
            deepspeed.ops.lamb.FusedLamb,
            torch.optim.AdamW,
        ),
        "scheduler": (schedules.WarmupLR, schedules.WarmupDecayLR, schedules.WarmupCosineLR),
    }
    for section, kinds in classes.items():
        for kind in kinds:
            arguments = inspect.signature(kind).parameters.values()
            optional = {a.name: a.default for a in arguments if a.default is not a.empty}
            yield f"{section}.params.", optional


def _keys(section: Any, prefix: str) -> Iterator[tuple[str, Any, str | None]]:
    """Yield the dotted name, the default and the alias of each key of a dict or a model."""
    entries: list[tuple[str, Any, str | None]] = []
    if isinstance(section, dict):
        entries = [(name, value, None) for name, value in section.items()]
    else:
        for name, field in type(section).model_fields.items():
            default = field.get_default(call_default_factory=True)
            if name in _OFF_BY_DEFAULT:
                default = get_args(field.annotation)[0]()
            entries.append((name, default, field.alias))
    for name, default, alias in entries:
        if isinstance(default, BaseModel | dict):
            yield from _keys(default, f"{prefix}{name}.")
        elif type(default) is not object and not name.startswith("_"):  # no sentinel or internal
            yield prefix + name, default, alias and prefix + alias


if __name__ == "__main__":
    print(as_json(), end="")
