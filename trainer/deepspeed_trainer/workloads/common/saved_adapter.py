"""Read a LoRA adapter that peft or dsjob saved."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.data.sources import bad_data, local_source, sampled_digest
from deepspeed_trainer.weights import ADAPTER_CONFIG, LazyWeights, WeightFiles, weight_files
from deepspeed_trainer.workloads.common.pretrained import ADAPTER_FILES
from dsjob_runtime.failures import JobError

PREFIX = "base_model.model."  # of every key
LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # the rows themselves, despite the name
MAGNITUDES = ".lora_magnitude_vector"  # of DoRA

# The settings of peft that determine each layer's rank and scale.
_SIZES = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# Settings that the saved tensors reflect, or that don't affect what the adapter computes.
_UNDERSTOOD = (
    *_SIZES,
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "peft_version",
    "revision",
    "target_modules",
    "trainable_token_indices",
)
_EXTENSIONS = ("modules_to_save", "modules_to_tie", "use_dora")
_ALLOWED_VALUES = {
    "task_type": ("CAUSAL_LM",),
    # The others, such as PiSSA, also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_MERGE = "Merge it into its base with peft, and use that as `pretrained`"


class SavedAdapter:
    """An adapter's settings and tensors. Raises JobError if it uses an unsupported feature."""

    def __init__(
        self, field: str, folder: Path, model_name: Callable[[str], str], *, is_plain: bool = True
    ) -> None:
        """`folder` may also be an export or a run. `model_name` gives a saved weight's new name.

        Unless `is_plain`, it may have DoRA and modules that were trained in full.
        """
        self._field = field
        places = (folder / place for place in (".", "adapter", "model", "model/adapter"))
        self.folder = next((p for p in places if (p / ADAPTER_CONFIG).exists()), folder)
        try:
            self.config = dict(json.loads((self.folder / ADAPTER_CONFIG).read_bytes()))
            self._files = WeightFiles(self.folder, ADAPTER_FILES)
        except (FileNotFoundError, ValueError) as error:
            raise self.error(f"is not a peft adapter: {error}") from error
        self._check_settings(_UNDERSTOOD if is_plain else _UNDERSTOOD + _EXTENSIONS)
        self.base: str | None = self.config.get("base_model_name_or_path")
        self.sizes = {key: self.config[key] for key in _SIZES if self.config.get(key)}

        self.is_dora = bool(self.config.get("use_dora"))
        self.modules_to_save: list[str] = self.config.get("modules_to_save") or []

        kinds = (LORA_A, LORA_B, TOKEN_ROWS, *([MAGNITUDES] if self.is_dora else []))
        self._keys: dict[str, dict[str, str]] = {kind: {} for kind in kinds}
        others = {}
        for key in self._files:
            if not (kind := next((kind for kind in self._keys if key.endswith(kind)), None)):
                if not self.modules_to_save:
                    raise self.unsupported(f"has the tensor {key}")
                others[model_name(key.removeprefix(PREFIX))] = key
                continue
            saved_module = key.removeprefix(PREFIX).removesuffix(kind)
            self._keys[kind][model_name(f"{saved_module}.weight").removesuffix(".weight")] = key
        # Those of `modules_to_save`, by the model's names.
        self.weights = LazyWeights(others, lambda name: self._files[others[name]])

    def modules(self, kind: str) -> list[str]:
        """Return the names of the modules that have a tensor of this kind."""
        return list(self._keys[kind])

    def get(self, module: str, kind: str) -> torch.Tensor | None:
        return self._files[self._keys[kind][module]] if module in self._keys[kind] else None

    def tokens(self, module: str) -> list[int]:
        """Return the tokens that have rows in `module`, in the order of the rows."""
        indices = self.config.get("trainable_token_indices") or []
        if isinstance(indices, dict):
            saved_module = self._keys[TOKEN_ROWS][module].removesuffix(TOKEN_ROWS)
            return next((ids for name, ids in indices.items() if saved_module.endswith(name)), [])
        return list(indices)

    def digest(self) -> str:
        files = self.folder / ADAPTER_CONFIG, *weight_files(self.folder, ADAPTER_FILES)
        return sampled_digest(local_source("", path) for path in files)

    def error(self, problem: str) -> JobError:
        return bad_data(self._field, f"{self.folder} {problem}")

    def unsupported(self, feature: str) -> JobError:
        return self.error(f"{feature}, which is not supported. {_MERGE}")

    def _check_settings(self, understood: tuple[str, ...]) -> None:
        import peft

        defaults: dict[str, Any] = peft.LoraConfig().to_dict()
        for key, value in sorted(self.config.items(), key=lambda item: item[0] != "peft_type"):
            allowed = _ALLOWED_VALUES.get(key, [defaults.get(key)])
            if value and key not in understood and value not in allowed:
                raise self.unsupported(f"has {key}={value}")
