"""QLoRA's base model: which of its layers are in 4 bits, and their weights in both forms."""

import json
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from deepspeed_trainer.workloads.common import nf4
from dsjob_runtime.perf.language_models import text_parts

# Beside an adapter: the BitsAndBytesConfig of its base.
QUANTIZATION_CONFIG = "quantization_config.json"


class Quantization:
    """The quantized layers of one model. Its methods take weights' names without LoRA."""

    def __init__(
        self, model: Any, skipped: Iterable[str] = (), only: Container[str] | None = None
    ) -> None:
        """Choose the layers of `model` that transformers would, apart from a vision tower's.

        `skipped` has patterns of modules to leave out. `only` limits the choice to these weights.
        """
        from transformers.quantizers import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        patterns = HfQuantizer.get_modules_to_not_convert(
            model, list(skipped), model._keep_in_fp32_modules, add_default_skips=True
        )
        in_text = {module for part in text_parts(model) for module in part.modules()}
        self._layers: dict[str, Any] = {}
        self._unquantized: list[str] = []
        for name, module in model.named_modules():
            if type(module) in (torch.nn.Linear, Conv1D):
                is_chosen = module in in_text and should_convert_module(name, patterns)
                if is_chosen and (only is None or f"{name}.weight" in only):
                    self._layers[f"{name}.weight"] = module
                else:
                    self._unquantized.append(name)

    @classmethod
    def of_adapter(cls, folder: Path, model: Any) -> Self | None:
        """Return the quantization that the adapter in `folder` was trained on, if it says."""
        if not (folder / QUANTIZATION_CONFIG).exists():
            return None
        return cls(
            model, json.loads((folder / QUANTIZATION_CONFIG).read_bytes())["llm_int8_skip_modules"]
        )

    def __contains__(self, name: object) -> bool:
        return name in self._layers

    def apply_to(self, model: Any) -> None:
        """Quantize a model of the same architecture, which has an adapter and no weights yet."""
        for name in self._layers:
            layer = model.get_submodule(name.removesuffix(".weight"))
            nf4.convert(getattr(layer, "base_layer", layer))

    def packed(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Quantize a weight. This runs on the CPU, so that any attempt or export rounds alike."""
        return nf4.pack(weight.T if isinstance(self._layers[name], Conv1D) else weight)

    def unpacked(self, name: str, packed: torch.Tensor) -> torch.Tensor:
        layer = self._layers[name]
        matrix = nf4.unpack(packed, nf4.matrix_shape(layer), torch.float32)
        return matrix.T if isinstance(layer, Conv1D) else matrix

    def rounded(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return the values that the quantized model has for any weight."""
        return self.unpacked(name, self.packed(name, weight)) if name in self else weight

    def save(self, folder: Path) -> None:
        """Write the settings with which transformers quantizes the same layers."""
        settings = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=self._unquantized
        )
        settings.to_json_file(folder / QUANTIZATION_CONFIG)
