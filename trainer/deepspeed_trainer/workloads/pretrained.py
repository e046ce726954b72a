"""A pretrained model's weights, under the names that its class gives them."""

import shutil
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.weights import WeightFiles, stored_tensors, write_weights
from deepspeed_trainer.workloads.data.sources import bad_data


class PretrainedWeights:
    """Read one at a time, so that no rank ever holds them all."""

    def __init__(self, field: str, folder: Path, model: Any, cache: Path) -> None:
        """`model` has no values in it. `cache` takes a converted copy, if one is needed."""
        self._field, self._prefix = field, f"{model.base_model_prefix}."
        self._tensors = stored_tensors(model)
        if not self._open(folder):
            if not (cache / "whole").exists():
                self._convert(folder, model, cache)
            self._open(cache)

    def get(self, name: str) -> torch.Tensor | None:
        key = self._key(name)
        return self._files[key] if key else None

    def _key(self, name: str) -> str | None:
        """Some were saved from the model without its head."""
        return next((k for k in (name, name.removeprefix(self._prefix)) if k in self._files), None)

    def _open(self, folder: Path) -> bool:
        try:
            self._files = WeightFiles(folder)
        except ValueError as error:
            raise bad_data(self._field, str(error)) from error
        shapes = self._files.shapes
        return all(shapes.get(self._key(n) or "") == t.shape for n, t in self._tensors.items())

    def _convert(self, folder: Path, model: Any, cache: Path) -> None:
        """transformers renames and joins some weights as it loads them, such as a mixture's
        experts, and it reads the older format. So let it, once."""
        try:
            loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise bad_data(self._field, f"can't load the weights in {folder}: {error}") from error
        if missing := sorted(report["missing_keys"]):
            raise bad_data(
                self._field, f"{folder} lacks {len(missing)} weight(s), such as {missing[0]}"
            )
        shutil.rmtree(cache, ignore_errors=True)
        write_weights(((n, t.detach().clone()) for n, t in stored_tensors(loaded).items()), cache)
        (cache / "whole").touch()
