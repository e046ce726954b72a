"""The workload and the engine that a job's settings name. Each is imported only when chosen."""

import importlib
import inspect
import sys
from typing import Any

from deepspeed_trainer.config.train import Custom, Train
from deepspeed_trainer.contracts import Context, Engine, FirstWeights, Workload
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def make_workload(config: Train, context: Context) -> Workload:
    if config.custom:
        return _users_class(config.custom, context)(config.custom.options, context)
    name = config.workload_name
    module = importlib.import_module(f"deepspeed_trainer.workloads.{name}.workload")
    workload: Workload = getattr(module, f"{name.capitalize()}Workload")(config.workload, context)
    return workload


def make_engine(
    config: Train, workload: Workload, first_weights: FirstWeights, passed_on: dict[str, Any]
) -> Engine:
    if config.engine == "torch":
        from deepspeed_trainer.engines.ddp import TorchEngine

        return TorchEngine(config, workload, first_weights)
    if config.parallel.pipeline > 1:
        from deepspeed_trainer.engines.pipeline import PipelineEngine

        return PipelineEngine(config, workload, first_weights, passed_on)
    if config.engine == "chunked":
        from deepspeed_trainer.engines.chunked.engine import ChunkedEngine

        return ChunkedEngine(config, workload, first_weights)
    from deepspeed_trainer.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(config, workload, first_weights, passed_on)


def _users_class(custom: Custom, context: Context) -> type[Workload]:
    def refusal(problem: str) -> JobError:
        return JobError(failures.INVALID_SPEC, f"spec.train.custom.class: {problem}")

    module, _, name = custom.import_path.partition(":")
    sys.path.append(folder := str(context.storage / custom.folder))
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise refusal(f"there is no module {error.name} in the image or in {folder}") from error
    if not (isinstance(found, type) and issubclass(found, Workload)):
        raise refusal(
            f"{module} has no subclass of deepspeed_trainer.contracts.Workload named {name}"
        )
    if inspect.isabstract(found):
        raise refusal(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}")
    return found
