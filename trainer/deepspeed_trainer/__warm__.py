"""What a warm spare imports ahead of an attempt. Its arguments are those of the ranks to come."""

import importlib
import json
import sys
from pathlib import Path

import deepspeed_trainer.job  # noqa: F401
from deepspeed_trainer.config.train import BUILT_IN

_settings = json.loads(Path(sys.argv[-1]).read_bytes())
_modules = ["torch._dynamo"]  # the first optimizer imports it
if _settings.get("engine") == "torch":
    _modules += ["deepspeed_trainer.engines.ddp"]
elif _settings.get("engine") == "chunked":
    _modules += ["deepspeed_trainer.engines.chunked.engine"]
else:
    _modules += [
        "deepspeed_trainer.engines.deepspeed",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ]
for _name in _settings.keys() & set(BUILT_IN):
    _modules += [f"deepspeed_trainer.workloads.{_name}.workload"]
    _modules += ["transformers.models.llama.modeling_llama"] * (_name in ("gpt", "vlm"))
    _modules += ["peft"] * ("lora" in _settings[_name])
for _module in _modules:
    importlib.import_module(_module)
