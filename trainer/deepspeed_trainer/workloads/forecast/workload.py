"""The `forecast` workload: an LSTM learns the next values of a column from a window of rows."""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from deepspeed_trainer.config.forecast import Forecast
from deepspeed_trainer.contracts import Samples, Tensors, Workload
from deepspeed_trainer.workloads.common import seeded
from deepspeed_trainer.workloads.forecast.encoding import Encoding
from deepspeed_trainer.workloads.forecast.model import (
    ENCODINGS,
    ExportConfig,
    Forecaster,
    training_flops,
)
from deepspeed_trainer.workloads.forecast.splits import read_splits
from deepspeed_trainer.workloads.forecast.windows import Windows

_ENCODING, _OVERLAP = "forecast.encoding", "forecast.overlap"  # keys of `context.pins`
_TRAINING, _VALIDATION = "forecast.data", "forecast.data.validationPath"
_ARRAYS = ("inputs", "targets", "ends")


class ForecastWorkload(Workload):
    """Trains an LSTM to forecast one column of a table."""

    name = "forecast"
    weights_by_name = True
    options: Forecast

    def prepare(self) -> None:
        splits = read_splits(self.options, self.context.storage)
        self.context.pins[_ENCODING] = ENCODINGS.dump_json(splits.training.encoding).decode()
        self.context.pins[_OVERLAP] = str(splits.overlap)
        self.context.cache.mkdir(parents=True, exist_ok=True)
        for split, windows in ((_TRAINING, splits.training), (_VALIDATION, splits.validation)):
            if windows:
                for name in _ARRAYS:
                    np.save(self.context.cache / f"{split}.{name}.npy", getattr(windows, name))

    def open(self) -> None:
        flops = training_flops(self._encoding.width, self.options)
        validates = self.options.data.validation_fraction != 0
        self._windows = {}
        for split in (_TRAINING, _VALIDATION) if validates else (_TRAINING,):
            arrays = {name: np.load(self.context.cache / f"{split}.{name}.npy") for name in _ARRAYS}
            self._windows[split] = Windows(self.options, self._encoding, flops=flops, **arrays)

    def data_fingerprints(self) -> dict[str, str]:
        def digest(windows: Windows) -> str:
            hasher = hashlib.sha256(self.context.pins[_ENCODING].encode())
            for name in _ARRAYS:
                hasher.update(getattr(windows, name).tobytes())
            return hasher.hexdigest()

        return {split: digest(windows) for split, windows in self._windows.items()}

    def training_samples(self) -> Samples:
        return self._windows[_TRAINING]

    def validation_samples(self) -> Samples | None:
        return self._windows.get(_VALIDATION)

    def build_model(self) -> torch.nn.Module:
        return Forecaster(self._encoding.width, self.options)

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        if name.startswith("head."):
            return torch.zeros(shape)
        width = shape[0] // 4  # of each gate
        return seeded.uniform_weight(self.context.seed, name, shape, 1 / math.sqrt(width))

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        return self.summed_measures(model, tensors)["loss"]

    def summed_measures(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        changes = tensors["future"] - tensors["past"][:, -1, :1]
        errors = changes - model(tensors["past"]).float()
        return {
            "loss": errors.square().sum(),
            "absolute": errors.abs().sum(),
            "baselineLoss": changes.square().sum(),
            "baselineAbsolute": changes.abs().sum(),
        }

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        deviation, span = self._encoding.deviations[0], self._encoding.target_range
        errors = {
            "rmse": math.sqrt(means["loss"]) * deviation,
            "mae": means["absolute"] * deviation,
            "baselineRmse": math.sqrt(means["baselineLoss"]) * deviation,
            "baselineMae": means["baselineAbsolute"] * deviation,
        }
        scaled = {f"{name}Scaled": error / span for name, error in errors.items()}
        return {"loss": means["loss"], **errors, **scaled}

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        ExportConfig(self.options, self._encoding).write(folder)

    def conclude(self, model: Path) -> dict[str, Any]:
        training, validation = (len(self._windows.get(p, ())) for p in (_TRAINING, _VALIDATION))
        overlap = int(self.context.pins[_OVERLAP])
        return {"windows": {"training": training, "validation": validation, "overlap": overlap}}

    @cached_property
    def _encoding(self) -> Encoding:
        return ENCODINGS.validate_json(self.context.pins[_ENCODING])
