"""What a warm spare imports ahead of an attempt. Its arguments are those of the ranks to come."""

import importlib
import json
import sys
from pathlib import Path

import deepspeed_trainer.job  # noqa: F401

_settings = json.loads(Path(sys.argv[-1]).read_bytes())
_modules = ["torch._dynamo"]  # the first optimizer imports it
if _settings.get("engine") == "torch":
    _modules += ["deepspeed_trainer.engines.ddp"]
else:
    _modules += [
        "deepspeed_trainer.engines.deepspeed",
        "deepspeed.runtime.zero.muon.muon_optimizer",
    ]
if _gpt := _settings.get("gpt"):
    _modules += [
        "deepspeed_trainer.workloads.gpt.workload",
        "transformers.models.llama.modeling_llama",
    ]
    _modules += ["peft"] * ("lora" in _gpt)
for _module in _modules:
    importlib.import_module(_module)
