"""Creates the workload and the engine that a config names. Each is imported only when chosen."""

import importlib
import inspect
import sys

from deepspeed_trainer.config.train import Custom, Train
from deepspeed_trainer.contracts import Context, Workload
from deepspeed_trainer.engines.base import Engine, EngineArgs
from deepspeed_trainer.engines.registry import ENGINES
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


def make_workload(config: Train, context: Context) -> Workload:
    if config.custom:
        return _custom_class(config.custom, context)(config.custom.options, context)
    name = config.workload_name
    package = f"{name}.pretrained" if config.workload.is_whole_model else name
    module = importlib.import_module(f"deepspeed_trainer.workloads.{package}.workload")
    workload: Workload = getattr(module, f"{name.capitalize()}Workload")(config.workload, context)
    return workload


def make_engine(args: EngineArgs) -> Engine:
    module, _, name = ENGINES[args.config.engine].factory.partition(":")
    engine: Engine = getattr(importlib.import_module(module), name)(args)
    return engine


def _custom_class(custom: Custom, context: Context) -> type[Workload]:
    def invalid(problem: str) -> JobError:
        return JobError(failures.INVALID_SPEC, f"spec.train.custom.class: {problem}")

    module, _, name = custom.import_path.partition(":")
    folder = str(context.storage / custom.folder)
    sys.path.append(folder)
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise invalid(f"there is no module {error.name} in the image or in {folder}") from error
    if not (isinstance(found, type) and issubclass(found, Workload)):
        raise invalid(
            f"{module} has no subclass of deepspeed_trainer.contracts.Workload named {name}"
        )
    if inspect.isabstract(found):
        raise invalid(f"{name} must define {', '.join(sorted(found.__abstractmethods__))}")
    return found
