"""Read a pretrained model's config, and its weights under the model's parameter names."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.data.sources import bad_data, local_source, sampled_digest
from deepspeed_trainer.weights import WeightFiles, stored_tensors, weight_files, write_weights

_COMPLETE = "whole"  # an empty file, written last, that marks a complete conversion


def read_config(field: str, folder: Path) -> Any:
    """Load a transformers config, rejecting remote code and quantized models."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many types
        problem = f"transformers can't read the config in {folder}: {str(error).splitlines()[0]}"
        raise bad_data(field, problem) from error
    if getattr(config, "quantization_config", None):
        raise bad_data(field, "its weights are quantized. Use the unquantized model")
    return config


def save_config(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)


def model_digest(folder: Path) -> str:
    files = weight_files(folder) or sorted(folder.glob("pytorch_model*.bin"))
    return sampled_digest(local_source("", path) for path in (folder / "config.json", *files))


class PretrainedWeights:
    """Reads pretrained weights one at a time, so that no rank holds them all."""

    def __init__(
        self,
        field: str,
        folder: Path,
        model: Any,
        cache: Path,
        local_ranks: int,
        is_optional: Callable[[str], bool] = lambda _: False,
        prefix: str = "",
    ) -> None:
        """Open the weights in `folder` for `model`, which may be on the meta device.

        `cache` receives a converted copy if one is needed. `is_optional` selects weights that may
        be missing, such as a new head's. `prefix` is the model's prefix in a larger checkpoint.
        """
        self._is_optional = is_optional
        self._field = field
        self._prefix = prefix or f"{model.base_model_prefix}."
        self._tensors = stored_tensors(model)
        if not self._open(folder):
            if not (cache / _COMPLETE).exists():
                self._convert(folder, model, cache, local_ranks)
            self._open(cache)

    def get(self, name: str) -> torch.Tensor | None:
        key = self._key(name)
        return self._files[key] if key else None

    def _key(self, name: str) -> str | None:
        """Return a weight's key in the files, which were saved with or without a head's prefix."""
        shape = self._tensors[name].shape
        keys = (name, name.removeprefix(self._prefix), self._prefix + name)
        return next((key for key in keys if self._files.shapes.get(key) == shape), None)

    def _open(self, folder: Path) -> bool:
        """Open the files in `folder`, and return whether they have every required weight."""
        try:
            self._files = WeightFiles(folder)
        except ValueError as error:
            raise bad_data(self._field, str(error)) from error
        return all(self._key(name) or self._is_optional(name) for name in self._tensors)

    def _convert(self, folder: Path, model: Any, cache: Path, local_ranks: int) -> None:
        """Load the model once through transformers, and save its weights to `cache`.

        transformers renames and fuses some weights as it loads them, such as MoE experts, and it
        reads the older pytorch_model.bin format.
        """
        try:
            transformers.logging.set_verbosity_error()
            loaded, loading_info = type(model).from_pretrained(
                folder,
                config=copy.deepcopy(model.config),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise bad_data(self._field, f"can't load the weights in {folder}: {error}") from error
        absent = {
            *loading_info["missing_keys"],
            *(name for name, *_ in loading_info["mismatched_keys"]),
        }
        if missing := sorted(n for n in absent & self._tensors.keys() if not self._is_optional(n)):
            raise bad_data(
                self._field, f"{folder} lacks {len(missing)} weight(s), such as {missing[0]}"
            )
        shutil.rmtree(cache, ignore_errors=True)
        tensors = stored_tensors(loaded).items()
        loaded_weights = ((n, t.detach().clone()) for n, t in tensors if n not in absent)
        write_weights(loaded_weights, cache, local_ranks=local_ranks)
        (cache / _COMPLETE).touch()
