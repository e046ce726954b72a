"""The imports that a warm spare does before an attempt. It gets the arguments of the ranks."""

import importlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import deepspeed_trainer.job  # noqa: F401
from deepspeed_trainer.config.train import BUILT_IN
from deepspeed_trainer.engines.registry import DEEPSPEED, ENGINES


def _modules(train: dict[str, Any]) -> Iterator[str]:
    yield "torch._dynamo"  # the first optimizer imports it
    engine = ENGINES.get(train.get("engine", ""), DEEPSPEED)
    yield engine.factory.partition(":")[0]
    yield from engine.warm_imports
    for workload in train.keys() & set(BUILT_IN):
        yield f"deepspeed_trainer.workloads.{workload}.workload"
        if workload in ("vit", "vlm") and "pretrained" in (
            train[workload].get("model") or train[workload]
        ):
            yield f"deepspeed_trainer.workloads.{workload}.pretrained.workload"
        if workload in ("gpt", "vlm"):
            yield "transformers.models.llama.modeling_llama"
        if "lora" in train[workload]:
            yield "peft"


for _module in _modules(json.loads(Path(sys.argv[-1]).read_bytes())):
    importlib.import_module(_module)
