"""LoRA through peft: inject an adapter, then merge or save it for an export."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from deepspeed_trainer.config.gpt import Lora
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.weights import write_tensors
from deepspeed_trainer.workloads.common import dora, expert_lora, nf4, saved_adapter, seeded
from deepspeed_trainer.workloads.common.causal_lm import token_rows
from deepspeed_trainer.workloads.common.modules_to_save import ModulesToSave
from deepspeed_trainer.workloads.common.pretrained import ADAPTER_FILES
from deepspeed_trainer.workloads.common.saved_adapter import MAGNITUDES, TOKEN_ROWS, SavedAdapter
from dsjob_runtime.perf.language_models import text_parts
from dsjob_runtime.rank import records

_BASE, _LORA_A, _LORA_B = ".base_layer.weight", ".lora_A.default.weight", ".lora_B.default.weight"
_SAVED_KINDS = {_LORA_A: saved_adapter.LORA_A, _LORA_B: saved_adapter.LORA_B}


def base_name(name: str) -> str | None:
    """Return a weight's name in the model without LoRA, or None for an adapter weight."""
    is_adapter = name.endswith(
        (_LORA_A, _LORA_B, token_rows.SUFFIX, dora.SUFFIX, *expert_lora.SUFFIXES)
    )
    return None if is_adapter else name.replace(".base_layer.", ".")


class Adapter:
    """A LoRA configuration, validated against the model that it is for."""

    def __init__(
        self, field: str, config: Lora, model: Any, saved: SavedAdapter | None = None
    ) -> None:
        """Choose the target modules of `model`, which is on the meta device and has no LoRA.

        With `saved`, the adapter has that one's modules, sizes and weights.
        """
        import peft

        nf4.import_bitsandbytes()
        self._field, self._saved = field, saved
        self._is_dora = saved.is_dora if saved else config.dora
        endings = saved.modules_to_save if saved else config.modules_to_save or ()
        self.modules_to_save = ModulesToSave(f"{field}.modulesToSave", endings, model)
        self._experts = None
        if config.experts:
            self._experts = expert_lora.ExpertLora(
                f"{field}.experts", model, config.rank, config.alpha
            )
        names = {module: name for name, module in model.named_modules()}
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        self._embedding, self._head = names[embedding], names[head]
        self._is_tied = head.weight is embedding.weight
        linear = {n: m for m, n in names.items() if isinstance(m, torch.nn.Linear | Conv1D)}
        in_text = {module for part in text_parts(model) for module in part.modules()}
        layers = [name for name, m in linear.items() if m in in_text and m is not head]
        others = [name for name, module in linear.items() if module not in in_text]

        sizes = {"r": config.rank, "lora_alpha": config.alpha}
        if saved:
            modules, sizes = self._saved_modules(saved, layers), saved.sizes
        else:
            modules = self._chosen_modules(config, model, layers, others)
        if not (modules := [name for name in modules if not self.modules_to_save.covers(name)]):
            raise bad_spec(f"{field}.modulesToSave", "leaves no layer for LoRA to adapt")
        targets = sorted(set(map(_last_part, modules)))
        if set(modules) != {names[m] for m in in_text if _last_part(names[m]) in targets}:
            targets = modules
        # One pattern for all the blocks of a tower.
        excluded = {
            _any_block(name)
            for module, name in names.items()
            if module not in in_text and _last_part(name) in targets
        }
        self._transposed = {name for name in modules if isinstance(linear[name], Conv1D)}
        self._settings = sizes | {
            "task_type": peft.TaskType.CAUSAL_LM,
            "lora_dropout": config.dropout,
            "target_modules": targets,
            "exclude_modules": "|".join(sorted(excluded)) or None,
            "fan_in_fan_out": bool(self._transposed),
        }
        with torch.device("meta"):
            self.add_to(adapted := copy.deepcopy(model), tokens=())
        self._scales = {name: adapted.get_submodule(name).scaling["default"] for name in modules}
        if saved:
            self._check_saved(saved, config, adapted)

    @property
    def saved_tokens(self) -> set[int]:
        """The tokens whose rows the saved adapter has."""
        saved = self._saved
        return {t for m in saved.modules(TOKEN_ROWS) for t in saved.tokens(m)} if saved else set()

    def add_to(self, model: Any, tokens: Sequence[int]) -> None:
        """Freeze the model, and add LoRA layers and trained rows for `tokens`."""
        import peft

        try:
            peft.inject_adapter_in_model(peft.LoraConfig(**self._settings), model)
        except ValueError as error:
            raise bad_spec(f"{self._field}.targets", f"peft refuses them: {error}") from error
        names = dict(model.named_parameters())
        for name in (name for name in names if name.endswith(_LORA_A)):
            if name.replace(_LORA_A, _BASE) not in names:
                raise bad_spec(
                    f"{self._field}.targets",
                    f"{name.removesuffix(_LORA_A)} is not a plain linear layer. Choose others",
                )
            if self._is_dora:
                dora.add_to(model.get_submodule(name.removesuffix(_LORA_A)))
        if self._experts:
            self._experts.add_to(model)
        self.modules_to_save.unfreeze(model)
        if tokens:
            token_rows.add_to(model, tokens)

    def initial_weight(self, name: str, shape: torch.Size, seed: int) -> torch.Tensor:
        """Initialize A or B as it was saved, or as peft does: the update starts at zero."""
        if name.endswith(expert_lora.SUFFIXES):
            return expert_lora.initial_weight(name, shape, seed)
        suffix = _LORA_B if name.endswith(_LORA_B) else _LORA_A
        module, kind = name.removesuffix(suffix), _SAVED_KINDS[suffix]
        if self._saved and (saved := self._saved.get(module, kind)) is not None:
            return saved
        if suffix == _LORA_B:
            return torch.zeros(shape)
        return seeded.uniform_weight(seed, name, shape, 1 / math.sqrt(shape[1]))

    def initial_magnitude_change(
        self, name: str, shape: torch.Size, base_weight: Callable[[str], torch.Tensor]
    ) -> torch.Tensor:
        """Initialize DoRA's parameter. `base_weight` returns a weight of the model without LoRA."""
        module = name.removesuffix(dora.SUFFIX)
        if not self._saved or (magnitudes := self._saved.get(module, MAGNITUDES)) is None:
            return torch.zeros(shape)
        return magnitudes.float() - self._norms(module, base_weight(f"{module}.weight"))

    def saved_weight(self, name: str) -> torch.Tensor | None:
        """Return a weight of the base model that the saved adapter replaces."""
        return self._saved.weights.get(name) if self._saved else None

    def with_saved(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return a weight of the base model with the saved adapter merged in."""
        module = name.removesuffix(".weight")
        if self._saved and module in self._scales:
            a, b = (self.initial_weight(module + s, weight.shape, 0) for s in _SAVED_KINDS)
            magnitudes = self._saved.get(module, MAGNITUDES) if self._is_dora else None
            return self._updated(module, weight, a, b, magnitudes)
        if (replacement := self.saved_weight(name)) is not None:
            return replacement
        if self._saved and (rows := self._saved.get(module, TOKEN_ROWS)) is not None:
            ids = torch.tensor(self._saved.tokens(module))
            return weight.float().index_copy(0, ids, rows.float())
        return weight

    def merged(
        self, name: str, weights: Mapping[str, torch.Tensor], tokens: Sequence[int]
    ) -> torch.Tensor:
        """Return a weight with its trained update merged in."""
        if name.endswith(_BASE):
            a, b = (weights[name.replace(_BASE, suffix)] for suffix in _SAVED_KINDS)
            module, weight = name.removesuffix(_BASE), weights[name]
            magnitudes = self._magnitudes(module, weight, weights) if self._is_dora else None
            return self._updated(module, weight, a, b, magnitudes)
        if self._experts and name + expert_lora.A in weights:
            return self._experts.merged(name, weights)
        if (rows := name.removesuffix(".weight") + token_rows.SUFFIX) in weights:
            return weights[name].float().index_add(0, torch.tensor(tokens), weights[rows])
        return weights[name]

    def write(
        self,
        folder: Path,
        weights: Mapping[str, torch.Tensor],
        tokens: Sequence[int],
        base: str,
        revision: str | None,
    ) -> None:
        """Save the adapter alone, in peft's format."""
        import peft

        tensors = {
            name.replace(".default.", "."): weights[name]
            for name in weights
            if name.endswith((_LORA_A, _LORA_B))
        }
        tensors |= self.modules_to_save.tensors(weights)
        tensors |= self._experts.tensors(weights) if self._experts else {}
        for module in self._scales if self._is_dora else ():
            base_weight = weights[module + _BASE]
            tensors[module + MAGNITUDES] = self._magnitudes(module, base_weight, weights)
        indices: Any = None
        if tokens:
            modules = [self._embedding] if self._is_tied else [self._embedding, self._head]
            indices = list(tokens) if self._is_tied else {name: list(tokens) for name in modules}
            for module in modules:
                merged = self.merged(f"{module}.weight", weights, tokens)
                tensors[module + TOKEN_ROWS] = merged[list(tokens)]
        peft.LoraConfig(
            **self._settings,
            **self.modules_to_save.settings,
            **(self._experts.settings if self._experts else {}),
            use_dora=self._is_dora,
            base_model_name_or_path=base,
            revision=revision,
            trainable_token_indices=indices,
            inference_mode=True,
        ).save_pretrained(str(folder))
        prefixed = {saved_adapter.PREFIX + name: tensor for name, tensor in tensors.items()}
        write_tensors(prefixed, folder / ADAPTER_FILES[0])

    def _updated(
        self,
        module: str,
        weight: torch.Tensor,
        a: torch.Tensor,
        b: torch.Tensor,
        magnitudes: torch.Tensor | None = None,
    ) -> torch.Tensor:
        delta: torch.Tensor = self._scales[module] * (b.float() @ a.float())
        updated = self._by_output(module, weight.float()) + delta
        if magnitudes is not None:
            updated = dora.rescaled(updated, magnitudes)
        return self._by_output(module, updated)

    def _magnitudes(
        self, module: str, weight: torch.Tensor, weights: Mapping[str, torch.Tensor]
    ) -> torch.Tensor:
        return self._norms(module, weight) + weights[module + dora.SUFFIX]

    def _norms(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        return dora.norms(self._by_output(module, weight))

    def _by_output(self, module: str, weight: torch.Tensor) -> torch.Tensor:
        """Convert between a module's weight and a matrix with a row for each output."""
        return weight.T if module in self._transposed else weight

    def _chosen_modules(
        self, config: Lora, model: Any, layers: list[str], others: list[str]
    ) -> list[str]:
        """Return the `layers` that the settings target. `others` are those of a frozen tower."""
        known = set(map(_last_part, layers))
        # In a mixture-of-experts (MoE) model, these names also match the fused expert weights.
        is_moe = any("experts" in name for name, _ in model.named_parameters())
        ambiguous = {"gate_proj", "up_proj", "down_proj", "gate"} if is_moe else set()
        # Its routers and grouped projections may be subclasses that compute something else.
        subclasses = (n for n in layers if type(model.get_submodule(n)) is not torch.nn.Linear)
        ambiguous.update(map(_last_part, subclasses) if is_moe else ())
        targets = set(config.targets or known - ambiguous)
        in_tower = targets.intersection(map(_last_part, others)) - known
        if unknown := targets - known - (in_tower if targets & known else set()):
            problem = f"the model has no layer {min(unknown)!r}, only {', '.join(sorted(known))}"
            raise bad_spec(f"{self._field}.targets", problem)
        if in_tower:
            names = ", ".join(sorted(in_tower))
            message = f"LoRA skips {names}: only a tower that text does not reach has such layers."
            records.send(records.Notice("TargetsUnused", message, warning=True))
        return [name for name in layers if _last_part(name) in targets]

    def _saved_modules(self, saved: SavedAdapter, layers: list[str]) -> list[str]:
        """Return the `layers` that a saved adapter has, or targets if only its config is here."""
        from peft import LoraConfig
        from peft.tuners.tuners_utils import check_target_module_exists

        modules = saved.modules(saved_adapter.LORA_B)
        if not modules:
            config = LoraConfig.from_pretrained(str(saved.folder))
            modules = [name for name in layers if check_target_module_exists(config, name)]
        for module in set(modules).difference(layers):
            # An adapter that was trained on text alone is still zero in a tower.
            if (b := saved.get(module, saved_adapter.LORA_B)) is not None and b.any():
                raise saved.error(f"adapts {module}, which is not a linear layer of this decoder")
        if not (found := [name for name in layers if name in modules]):
            raise saved.error("adapts no layer of this model")
        return found

    def _check_saved(self, saved: SavedAdapter, config: Lora, adapted: Any) -> None:
        """Raise JobError if the saved adapter does not fit the settings or the model."""
        values = {
            "rank": (config.rank, saved.sizes.get("r")),
            "alpha": (config.alpha, saved.sizes.get("lora_alpha")),
            "targets": (sorted(config.targets or ()), sorted(set(map(_last_part, self._scales)))),
            "dora": (config.dora, saved.is_dora),
            "modules_to_save": (
                sorted(config.modules_to_save or ()),
                sorted(saved.modules_to_save),
            ),
        }
        for name, (given, found) in values.items():
            for setting in config.changed(name) if given != found else ():
                problem = f"is {given}, but lora.adapter has {found}. Leave it out"
                raise bad_spec(f"{self._field}.{setting}", problem)

        kinds = _SAVED_KINDS | ({dora.SUFFIX: MAGNITUDES} if self._is_dora else {})
        if has_tensors := bool(saved.modules(saved_adapter.LORA_B)):
            self.modules_to_save.check(saved)
        for module in self._scales if has_tensors else ():
            for suffix, kind in kinds.items():
                tensor, shape = (
                    saved.get(module, kind),
                    adapted.get_parameter(module + suffix).shape,
                )
                if tensor is None or tensor.shape != shape:
                    problem = f"has no {module}{kind} of the shape {list(shape)}"
                    raise saved.error(f"{problem}, so it is for another model")
        with_rows = {self._embedding} if self._is_tied else {self._embedding, self._head}
        if unknown := set(saved.modules(TOKEN_ROWS)) - with_rows:
            raise saved.error(f"has trainable_token_indices for {min(unknown)} alone")
        rows = adapted.get_input_embeddings().num_embeddings
        if (largest := max(self.saved_tokens, default=0)) >= rows:
            problem = f"trains token {largest}, but the model has only {rows}"
            raise saved.error(f"{problem}. List the tokens that it added in gpt.specialTokens")


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _any_block(name: str) -> str:
    """Return a regular expression for a module's name, with any numbers for those of its blocks."""
    return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))
