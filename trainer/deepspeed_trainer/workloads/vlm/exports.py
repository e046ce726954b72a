"""Load an exported vision-language model, and write the config that this needs."""

import json
from pathlib import Path
from typing import Any

import transformers

from deepspeed_trainer.weights import WeightFiles, stored_tensors
from deepspeed_trainer.workloads.common.causal_lm import architecture
from deepspeed_trainer.workloads.vlm.model import Design, VisionLanguageModel

CONFIG_FILE = "vlm.json"
_CONFIGS = ("vision", "qformer", "language")


def describe(folder: Path, design: Design, language: Any) -> None:
    """Write vlm.json, which holds the configs of all the model's parts."""
    parts = vars(design) | {"language": language}
    for name in (name for name in _CONFIGS if parts[name]):
        config = json.loads(parts[name].to_json_string(use_diff=False)) | {"_name_or_path": ""}
        parts[name] = {"class": type(parts[name]).__name__, "config": config}
    (folder / CONFIG_FILE).write_text(json.dumps(parts, indent=2))


def load(folder: Path) -> tuple[VisionLanguageModel, Design, Any]:
    """Return the model in fp32, its vision settings and its tokenizer."""
    parts = json.loads((folder / CONFIG_FILE).read_bytes())
    for name in (name for name in _CONFIGS if parts[name]):
        parts[name] = getattr(transformers, parts[name]["class"]).from_dict(parts[name]["config"])
    language = architecture.build(parts.pop("language"))
    design = Design(**parts)
    model = VisionLanguageModel(design, language)
    weights = WeightFiles(folder)
    for name, tensor in stored_tensors(model).items():
        tensor.data.copy_(weights[name])
    return model.eval(), design, transformers.AutoTokenizer.from_pretrained(folder)
