"""LoRA through peft: adding it to a model, and taking it out again for an export."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from deepspeed_trainer.config.gpt import Lora
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.weights import write_tensors
from deepspeed_trainer.workloads.common import initialization

_BASE, _DOWN, _UP = ".base_layer.weight", ".lora_A.default.weight", ".lora_B.default.weight"


def plain_name(name: str) -> str | None:
    """A weight's name in the model without LoRA. None for LoRA's own."""
    return None if name.endswith((_DOWN, _UP)) else name.replace(".base_layer.", ".")


def initial_weight(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """As peft draws them. The addition begins at zero."""
    if name.endswith(_UP):
        return torch.zeros(shape)
    return initialization.uniform_weight(seed, name, shape, 1 / math.sqrt(shape[1]))


class Adapter:
    def __init__(
        self, field: str, config: Lora, model: Any, base: str | None, revision: str | None
    ) -> None:
        """`model` has no LoRA yet, and needs no values in it."""
        import peft

        self._field = f"{field}.targets"
        head = model.get_output_embeddings()
        layers = {
            name.rpartition(".")[2]: module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        }
        # In a mixture, peft takes these names for the experts' joined weights too.
        is_mixture = any("experts" in name for name, _ in model.named_parameters())
        ambiguous = {"gate_proj", "up_proj", "down_proj", "gate"} if is_mixture else set()
        targets = sorted(config.targets or layers.keys() - ambiguous)
        if unknown := [target for target in targets if target not in layers]:
            raise bad_spec(
                self._field,
                f"the model has no layer {unknown[0]!r}, only {', '.join(sorted(layers))}",
            )
        self._scale = config.alpha / config.rank
        self._transposed = isinstance(layers[targets[0]], Conv1D)
        self._settings = {
            "task_type": peft.TaskType.CAUSAL_LM,
            "base_model_name_or_path": base,
            "revision": revision,
            "r": config.rank,
            "lora_alpha": config.alpha,
            "lora_dropout": config.dropout,
            "target_modules": targets,
            "fan_in_fan_out": self._transposed,
        }

    def add_to(self, model: Any) -> None:
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(**self._settings), model)
        names = dict(model.named_parameters())
        for name in (name for name in names if name.endswith(_DOWN)):
            if name.replace(_DOWN, _BASE) not in names:
                raise bad_spec(
                    self._field, f"{name.removesuffix(_DOWN)} is no plain linear layer. Name others"
                )

    def merged(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if not name.endswith(_BASE):
            return weights[name]
        addition = weights[name.replace(_BASE, _UP)] @ weights[name.replace(_BASE, _DOWN)]
        return weights[name].float() + self._scale * (addition.T if self._transposed else addition)

    def write(self, folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
        """The addition alone, as peft saves it."""
        import peft

        peft.LoraConfig(**self._settings, inference_mode=True).save_pretrained(str(folder))
        own = (name for name in weights if plain_name(name) is None)
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": weights[name] for name in own
        }
        write_tensors(tensors, folder / "adapter_model.safetensors")
