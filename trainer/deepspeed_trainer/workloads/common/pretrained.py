"""A pretrained model: its config, and its weights under the names that its class gives them."""

import copy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.data.sources import bad_data, local_source, sampled_digest
from deepspeed_trainer.weights import WeightFiles, stored_tensors, weight_files, write_weights


def read_config(field: str, folder: Path) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # it raises many kinds
        problem = f"transformers can't read the config in {folder}: {str(error).splitlines()[0]}"
        raise bad_data(field, problem) from error
    if getattr(config, "quantization_config", None):
        raise bad_data(field, "its weights are quantized. Name the model that they came from")
    return config


def save_config(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    config.save_pretrained(folder)


def model_digest(folder: Path) -> str:
    files = weight_files(folder) or sorted(folder.glob("pytorch_model*.bin"))
    return sampled_digest(local_source("", path) for path in (folder / "config.json", *files))


class PretrainedWeights:
    """Read one at a time, so that no rank ever holds them all."""

    def __init__(
        self,
        field: str,
        folder: Path,
        model: Any,
        cache: Path,
        may_lack: Callable[[str], bool] = lambda _: False,
        prefix: str = "",
    ) -> None:
        """`model` has no values in it. `cache` takes a converted copy, if one is needed. Weights
        that it `may_lack` are those of a new head. `prefix` begins names in a larger model."""
        self._may_lack = may_lack
        self._field, self._prefix = field, prefix or f"{model.base_model_prefix}."
        self._tensors = stored_tensors(model)
        if not self._open(folder):
            if not (cache / "whole").exists():
                self._convert(folder, model, cache)
            self._open(cache)

    def get(self, name: str) -> torch.Tensor | None:
        key = self._key(name)
        return self._files[key] if key else None

    def _key(self, name: str) -> str | None:
        """Some were saved without their head, or with one."""
        shape = self._tensors[name].shape
        keys = (name, name.removeprefix(self._prefix), self._prefix + name)
        return next((key for key in keys if self._files.shapes.get(key) == shape), None)

    def _open(self, folder: Path) -> bool:
        try:
            self._files = WeightFiles(folder)
        except ValueError as error:
            raise bad_data(self._field, str(error)) from error
        return all(self._key(name) or self._may_lack(name) for name in self._tensors)

    def _convert(self, folder: Path, model: Any, cache: Path) -> None:
        """transformers renames and joins some weights as it loads them, such as a mixture's
        experts, and it reads the older format. So let it, once."""
        try:
            transformers.logging.set_verbosity_error()
            loaded, report = type(model).from_pretrained(
                folder,
                config=copy.deepcopy(model.config),
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
        except (OSError, RuntimeError, ValueError) as error:
            raise bad_data(self._field, f"can't load the weights in {folder}: {error}") from error
        absent = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if missing := sorted(n for n in absent & self._tensors.keys() if not self._may_lack(n)):
            raise bad_data(
                self._field, f"{folder} lacks {len(missing)} weight(s), such as {missing[0]}"
            )
        shutil.rmtree(cache, ignore_errors=True)
        tensors = stored_tensors(loaded).items()
        write_weights(((n, t.detach().clone()) for n, t in tensors if n not in absent), cache)
        (cache / "whole").touch()
