"""Read the files of a model that transformers saved in bitsandbytes' 4-bit format."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from deepspeed_trainer.weights import WeightFiles, as_bytes
from deepspeed_trainer.workloads.common import nf4

_STATE = ".quant_state.bitsandbytes__"  # follows a weight's key, and precedes its type


def is_nf4(settings: dict[str, Any]) -> bool:
    """Return whether a config's `quantization_config` is bitsandbytes' NF4."""
    return bool(settings.get("load_in_4bit")) and settings.get("bnb_4bit_quant_type") == "nf4"


class DequantizedFiles(WeightFiles):
    """A model folder's weights, with any quantized ones in fp32 and without their scales."""

    def __init__(self, folder: Path, entry_files: Iterable[str], model: Any) -> None:
        super().__init__(folder, entry_files)
        # bitsandbytes stores a Conv1D's weight as that of a linear layer.
        convolutions = (name for name, m in model.named_modules() if isinstance(m, Conv1D))
        self._transposed = tuple({f".{name.rpartition('.')[2]}.weight" for name in convolutions})
        self.quantized: dict[str, list[str]] = {}  # the keys of each weight's scales and settings
        for state in [key for key in self.shapes if _STATE in key]:
            key = state.partition(_STATE)[0]
            settings = json.loads(bytes(as_bytes(super()._read(state))))
            if (found := (settings["quant_type"], settings["blocksize"])) != (
                "nf4",
                nf4.BLOCK_SIZE,
            ):
                problem = f"{key} in {folder} is {found[0]} in blocks of {found[1]}"
                raise ValueError(f"{problem}. Only nf4 in blocks of {nf4.BLOCK_SIZE} is supported")
            self.quantized[key] = [part for part in self.shapes if part.startswith(f"{key}.")]
            for part in self.quantized[key]:
                del self.shapes[part], self._names[part]
            shape = torch.Size(settings["shape"])
            self.shapes[key] = shape[::-1] if key.endswith(self._transposed) else shape

    def _read(self, name: str) -> torch.Tensor:
        read = super()._read
        if name not in self.quantized:
            return read(name)
        functional = nf4.import_bitsandbytes().functional
        parts = {part: read(part) for part in self.quantized[name]}
        state = functional.QuantState.from_dict(parts, torch.device("cpu"))
        shape, state.dtype = state.shape, torch.float32
        weight: torch.Tensor = functional.dequantize_4bit(read(name), state).view(shape)
        return weight.T if name.endswith(self._transposed) else weight
