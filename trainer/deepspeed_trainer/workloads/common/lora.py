"""LoRA through peft: inject an adapter, then merge or save it for an export."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from deepspeed_trainer.config.gpt import Lora
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.weights import write_tensors
from deepspeed_trainer.workloads.common import seeded

_BASE, _LORA_A, _LORA_B = ".base_layer.weight", ".lora_A.default.weight", ".lora_B.default.weight"


def base_name(name: str) -> str | None:
    """Return a weight's name in the model without LoRA, or None for an adapter weight."""
    return None if name.endswith((_LORA_A, _LORA_B)) else name.replace(".base_layer.", ".")


def initial_weight(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Initialize an adapter weight as peft does. B is zero, so the update starts at zero."""
    if name.endswith(_LORA_B):
        return torch.zeros(shape)
    return seeded.uniform_weight(seed, name, shape, 1 / math.sqrt(shape[1]))


class Adapter:
    """A LoRA configuration, validated against the model that it is for."""

    def __init__(
        self, field: str, config: Lora, model: Any, base: str | None, revision: str | None
    ) -> None:
        """Choose the target modules of `model`, which has no LoRA yet and may be on meta."""
        import peft

        self._field = f"{field}.targets"
        head = model.get_output_embeddings()
        layers = {
            name.rpartition(".")[2]: module
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        }
        # In a mixture-of-experts (MoE) model, these names also match the fused expert weights.
        is_moe = any("experts" in name for name, _ in model.named_parameters())
        ambiguous = {"gate_proj", "up_proj", "down_proj", "gate"} if is_moe else set()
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
        for name in (name for name in names if name.endswith(_LORA_A)):
            if name.replace(_LORA_A, _BASE) not in names:
                raise bad_spec(
                    self._field,
                    f"{name.removesuffix(_LORA_A)} is not a plain linear layer. Choose others",
                )

    def merged(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Return a weight with its LoRA update merged in."""
        if not name.endswith(_BASE):
            return weights[name]
        delta = weights[name.replace(_BASE, _LORA_B)] @ weights[name.replace(_BASE, _LORA_A)]
        return weights[name].float() + self._scale * (delta.T if self._transposed else delta)

    def write(self, folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
        """Save the adapter alone, in peft's format."""
        import peft

        peft.LoraConfig(**self._settings, inference_mode=True).save_pretrained(str(folder))
        lora_names = (name for name in weights if base_name(name) is None)
        tensors = {
            f"base_model.model.{name.replace('.default.', '.')}": weights[name]
            for name in lora_names
        }
        write_tensors(tensors, folder / "adapter_model.safetensors")
