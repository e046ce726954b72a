"""LoRA on the experts of a mixture-of-experts (MoE) model, which are one tensor for all of a layer.

It computes what peft's `target_parameters` does. peft wraps the module and its weights in others,
which ZeRO-3 would not gather, so here the adapter's weights lie beside the experts' own.
"""

import copy
import math
import types
from collections.abc import Mapping
from typing import Any

import torch

from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.workloads.common import seeded

A, B = SUFFIXES = "_lora_A", "_lora_B"  # of shapes (experts, rank, in) and (experts, out, rank)


class ExpertLora:
    """The adapters of a model's experts."""

    def __init__(self, field: str, model: Any, rank: int, alpha: float) -> None:
        self._rank, self._scale = rank, alpha / rank
        # By module, the names of its weights and whether their rows are the inputs.
        self._modules = {
            name: (weights, getattr(module, "is_transposed", False))
            for name, module in model.named_modules()
            if name.endswith(".experts")
            and (weights := [n for n, w in module.named_parameters(recurse=False) if w.ndim == 3])
        }
        if not self._modules:
            raise bad_spec(field, "the model has no experts, or not as one tensor for each layer")

    @property
    def settings(self) -> dict[str, Any]:
        """What peft's LoraConfig needs to load the adapters."""
        names = {f"experts.{name}" for weights, _ in self._modules.values() for name in weights}
        return {"target_parameters": sorted(names)}

    def add_to(self, model: Any) -> None:
        for path, (names, is_transposed) in self._modules.items():
            module = model.get_submodule(path)
            for name in names:
                weight = getattr(module, name)
                experts, outputs, inputs = getattr(weight, "ds_shape", weight.shape)
                if is_transposed:
                    outputs, inputs = inputs, outputs
                for suffix, shape in ((A, (self._rank, inputs)), (B, (outputs, self._rank))):
                    module.register_parameter(
                        name + suffix, torch.nn.Parameter(torch.empty(experts, *shape))
                    )
            module.lora_scale, module.adapted_weights = self._scale, names
            module.forward = types.MethodType(_forward, module)

    def merged(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        _, is_transposed = self._modules[name.rpartition(".")[0]]
        parts = (weights[name + suffix].float() for suffix in ("", A, B))
        return _updated(*parts, scale=self._scale, is_transposed=is_transposed)

    def tensors(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the adapters as peft saves them. It wraps a module again for each later weight."""
        saved = {}
        for path, (names, _) in self._modules.items():
            for depth, name in enumerate(reversed(names)):
                a, b = (weights[f"{path}.{name}{suffix}"] for suffix in SUFFIXES)
                wrapper = path + ".base_layer" * depth
                saved[f"{wrapper}.lora_A.weight"] = a.flatten(0, 1)
                saved[f"{wrapper}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1).contiguous()
        return saved


def initial_weight(name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Initialize A or B as peft does: the update starts at zero."""
    if name.endswith(B):
        return torch.zeros(shape)
    return seeded.uniform_weight(seed, name, shape, 1 / math.sqrt(shape[-1]))


def _updated(
    weight: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, scale: float, is_transposed: bool
) -> torch.Tensor:
    left, right = (a.mT, b.mT) if is_transposed else (b, a)
    return torch.baddbmm(weight, left, right, alpha=scale)


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the experts' own code on a shallow copy of the module that has the updated weights."""
    adapted, is_transposed = copy.copy(module), getattr(module, "is_transposed", False)
    for name in module.adapted_weights:
        parts = (getattr(module, name + suffix) for suffix in ("", A, B))
        vars(adapted)[name] = _updated(*parts, scale=module.lora_scale, is_transposed=is_transposed)
    return type(module).forward(adapted, *args, **kwargs)
