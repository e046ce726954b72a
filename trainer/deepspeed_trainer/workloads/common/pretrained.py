"""A pretrained model's config and weights: read them, and save them as its own files have them."""

import copy
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.data.sources import bad_data, local_source, sampled_digest
from deepspeed_trainer.weights import (
    ADAPTER_CONFIG,
    ENTRY_FILES,
    LazyWeights,
    stored_tensors,
    weight_files,
)
from deepspeed_trainer.workloads.common.conversion import ConvertedWeights
from deepspeed_trainer.workloads.common.quantized_files import DequantizedFiles, is_nf4

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_CONFIG = "config.json"
_WEIGHTS_FILE_KEY = "transformers_weights"  # a config's name for a file with an unusual name


def read_config(field: str, folder: Path, may_be_nf4: bool = False) -> Any:
    """Load a transformers config, rejecting remote code and quantized models.

    With `may_be_nf4`, a model in bitsandbytes' NF4 gets the config of its dequantized self.
    """
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers raises many types
        problem = f"transformers can't read the config in {folder}: {str(error).splitlines()[0]}"
        raise bad_data(field, problem) from error
    if settings := vars(config).pop("quantization_config", None):
        if not is_nf4(settings):
            raise bad_data(field, "its weights are quantized, and not to NF4. Use the original")
        if not may_be_nf4:
            remedy = "Use the unquantized model, or as gpt.model set its `quantization` to nf4"
            raise bad_data(field, f"its weights are quantized. {remedy}")
    return config


def unquantized_modules(folder: Path) -> list[str]:
    """Return the patterns of the modules that were skipped when a model was quantized."""
    settings = json.loads((folder / _CONFIG).read_bytes()).get("quantization_config") or {}
    return list(settings.get("llm_int8_skip_modules") or ())


def save_config(
    model: Any, folder: Path, dtype: torch.dtype, base: Path | None = None, config: Any = None
) -> None:
    """Write config.json. `config` replaces the model's own, which may be only a part of it.

    The file of the pretrained model in `base` is kept, but for what has changed. transformers would
    rewrite it with keys that its older versions ignore, such as those for rotary positions.
    """
    config = copy.deepcopy(config or model.config)
    if type(config) is type(model.config) or not config.architectures:
        config.architectures = [type(model).__name__]
    for part in (config, *filter(None, (getattr(config, key) for key in config.sub_configs))):
        part.dtype = dtype
    if not base:
        config.save_pretrained(folder)
        return
    stored = json.loads((base / _CONFIG).read_bytes())
    _copy_changes(read_config("", base, may_be_nf4=True), config, stored)
    for key in (_WEIGHTS_FILE_KEY, "num_labels", "_num_labels"):  # `id2label` has the labels
        stored.pop(key, None)
    stored.pop("quantization_config", None)  # exports are dequantized
    (folder / _CONFIG).write_text(json.dumps(stored, indent=2, sort_keys=True) + "\n")


def _copy_changes(before: Any, after: Any, stored: dict[str, Any]) -> None:
    """Apply the differences between two configs to the JSON that the first was read from."""
    old, new = (json.loads(config.to_json_string(use_diff=False)) for config in (before, after))
    for key, value in new.items():
        if key in after.sub_configs and value and stored.get(key):
            _copy_changes(getattr(before, key), getattr(after, key), stored[key])
        elif value != old.get(key):
            stored[key] = value
    if "torch_dtype" in stored:  # the older name
        stored["torch_dtype"] = new["dtype"]


def entry_files(folder: Path) -> Sequence[str]:
    """Return the files that may hold or list the weights in `folder`, in order of preference."""
    if not (folder / _CONFIG).exists():
        return ADAPTER_FILES if (folder / ADAPTER_CONFIG).exists() else ENTRY_FILES
    name = json.loads((folder / _CONFIG).read_bytes()).get(_WEIGHTS_FILE_KEY)
    return [name] if name else ENTRY_FILES


def model_digest(folder: Path) -> str:
    files = weight_files(folder, ENTRY_FILES[:2]) or sorted(folder.glob("pytorch_model*.bin"))
    at_hand = filter(Path.exists, files)  # a tool that needs no weights downloads only their index
    return sampled_digest(local_source("", path) for path in (folder / _CONFIG, *at_hand))


class PretrainedWeights:
    """Reads pretrained weights one at a time, so that no rank holds them all."""

    def __init__(
        self,
        field: str,
        folder: Path,
        model: Any,
        is_optional: Callable[[str], bool] = lambda _: False,
        prefix: str = "",
    ) -> None:
        """Open the weights in `folder` for `model`, which may be on the meta device.

        `is_optional` selects weights that may be missing, such as a new head's. `prefix` is the
        model's prefix in a larger checkpoint.
        """
        cannot = f"can't load the weights in {folder}"
        try:
            files = DequantizedFiles(folder, entry_files(folder), model)
        except ValueError as error:
            raise bad_data(field, str(error)) from error
        if not files:
            raise bad_data(field, f"{cannot}: it has no {entry_files(folder)[0]}")
        try:
            self._weights = weights = ConvertedWeights(files, model, prefix)
        except (RuntimeError, ValueError) as error:  # such as experts of different shapes
            raise bad_data(field, f"{cannot}: {error}") from error
        self.model_name, self.untied = weights.model_name, weights.untied
        self.quantized = set(map(weights.model_name, files.quantized))  # in the files
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

        ignored = model._keys_to_ignore_on_load_missing or ()
        required = [name for name in stored_tensors(model) if not is_optional(name)]
        missing = [n for n in required if n not in weights]
        if missing := [n for n in missing if not any(re.search(p, n) for p in ignored)]:
            problem = f"lacks {len(missing)} weight(s), such as {min(missing)}"
            raise bad_data(field, f"{folder} {problem}")
        for name in required:
            if (found := weights.shapes.get(name)) not in (None, self._shapes[name]):
                shapes = f"{list(found or ())} there, and {list(self._shapes[name])} by its config"
                raise bad_data(field, f"{cannot}: {name} has the shape {shapes}")

        # The other tensors belong in an export, unless it is a model for another task.
        config = read_config(field, folder, may_be_nf4=True)
        classes = config.architectures or [type(model).__name__]
        self._keeps_unused = type(model).__name__ in classes or type(config) is not type(
            model.config
        )

    def get(self, name: str) -> torch.Tensor | None:
        return self._weights[name] if self._weights.shapes.get(name) == self._shapes[name] else None

    def saved(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype | None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield `weights` as these files have them, and the tensors that the model does not use."""
        return self._weights.saved(weights, dtype, self._keeps_unused)

    def keeps(self, key: str, tensor: torch.Tensor) -> bool:
        """Return whether `saved` yields this unused tensor, but for its precision."""
        files = self._weights.files
        is_kept = self._keeps_unused and key in files
        return is_kept and torch.equal(tensor, files[key].to(tensor.dtype))


def read_export(
    folder: Path, model: Any, pretrained: PretrainedWeights | None
) -> Mapping[str, torch.Tensor]:
    """Return the weights in `folder` by the names of `model`.

    Tensors that an export of `model` would lose are there too, so that they can be reported.
    """
    files = DequantizedFiles(folder, entry_files(folder), model)
    weights = ConvertedWeights(files, model)
    lost = [k for k in weights.unused if not (pretrained and pretrained.keeps(k, files[k]))]
    names = [*weights, *weights.untied(), *lost]
    return LazyWeights(names, lambda name: weights[name] if name in weights else files[name])
