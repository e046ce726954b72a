"""An export's description, and loading one."""

import json
from pathlib import Path
from typing import Any

import transformers

from deepspeed_trainer.weights import WeightFiles, stored_tensors
from deepspeed_trainer.workloads.gpt import architecture
from deepspeed_trainer.workloads.vlm.network import Design, VisionLanguageModel

_DESCRIPTION = "vlm.json"
_CONFIGS = ("vision", "qformer", "language")


def describe(folder: Path, design: Design, language: Any) -> None:
    parts = vars(design) | {"language": language}
    for name in (name for name in _CONFIGS if parts[name]):
        config = json.loads(parts[name].to_json_string(use_diff=False)) | {"_name_or_path": ""}
        parts[name] = {"class": type(parts[name]).__name__, "config": config}
    (folder / _DESCRIPTION).write_text(json.dumps(parts, indent=2))


def load(folder: Path) -> tuple[VisionLanguageModel, Design, Any]:
    """The model in fp32, how it takes images, and its tokenizer."""
    parts = json.loads((folder / _DESCRIPTION).read_bytes())
    for name in (name for name in _CONFIGS if parts[name]):
        parts[name] = getattr(transformers, parts[name]["class"]).from_dict(parts[name]["config"])
    language = architecture.build(parts.pop("language"))
    model, weights = VisionLanguageModel(design := Design(**parts), language), WeightFiles(folder)
    for name, tensor in stored_tensors(model).items():
        tensor.data.copy_(weights[name])
    return model.eval(), design, transformers.AutoTokenizer.from_pretrained(folder)
