"""The files of a `gpt` export: write them for transformers and peft, and read them for initFrom."""

import dataclasses
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.gpt import Gpt, Lora
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data
from deepspeed_trainer.storage import transfer
from deepspeed_trainer.weights import (
    ADAPTER_CONFIG,
    LazyWeights,
    stored_tensors,
    write_weights,
)
from deepspeed_trainer.workloads.common import hub, lora
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.common.pretrained import read_export, save_config
from deepspeed_trainer.workloads.common.quantization import Quantization
from deepspeed_trainer.workloads.common.saved_adapter import LORA_B, SavedAdapter
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.wire.urls import is_url

Weights = Mapping[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Exports:
    """Writes and reads the exports of one model."""

    model: LanguageModel
    options: Gpt
    context: Context

    def saved_tensors(
        self, weights: Weights, dtype: torch.dtype | None
    ) -> Iterable[tuple[str, torch.Tensor]]:
        if pretrained := self.model.weights:
            return pretrained.saved(weights, dtype)
        return ((name, weight.to(dtype)) for name, weight in weights.items())

    def finish(self, folder: Path, weights: Weights, dtype: torch.dtype) -> None:
        """Write the config, the tokenizer and any adapter beside the merged weights."""
        self._save_configs(folder, dtype)
        if self.model.adapter:
            self.write_adapter(folder / "adapter", weights)

    def write_adapter(self, folder: Path, weights: Weights) -> None:
        """Write the adapter, naming a base that has exactly the weights that it was trained on."""
        model, context, base = self.model, self.context, self.options.model.pretrained
        assert model.adapter
        weights = model.dequantized(weights)
        revision = context.pins.get(f"gpt.model.pretrained={base}")
        # peft would tie the rows of a head that the base's config wrongly calls tied.
        is_misread = model.is_untied_by_files and model.tokens.trained
        if context.init_from and context.frozen and (context.frozen / "config.json").exists():
            base, revision = self._in_storage(context.frozen), None
        elif context.init_from or is_misread or not base:
            names = {key: name for name in weights if (key := lora.base_name(name))}
            self._write_base(folder / "base", LazyWeights(names, lambda key: weights[names[key]]))
            base, revision = self._in_storage(folder / "base"), None
        model.adapter.write(folder, weights, model.tokens.trained, base, revision)
        if model.quantization:
            model.quantization.save(folder)
        model.tokens.save(folder)

    def read(self, folder: Path) -> Weights:
        """Return the weights of an export, a model or an adapter, by this model's names."""
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        return self._read_adapter(folder) if is_adapter else self._read_model(folder)

    def finish_import(self, source: Path, imported: Weights, frozen: Path) -> None:
        """Keep the source's stops and, for an adapter, the whole model as its base."""
        if self.model.adapter:
            tensors = stored_tensors(self.model.meta_model)

            def read(name: str) -> Any:
                if name in imported:
                    return imported[name]
                return self.model.initial_weight(name, tensors[name].shape)

            names = [name for name in tensors if name in imported or read(name) is not None]
            self._write_base(frozen, LazyWeights(names, read))
        self.model.tokens.inherit(source, frozen)

    def _read_model(self, folder: Path) -> Weights:
        model, tensors = self.model, stored_tensors(self.model.meta_model)
        stored = read_export(folder, model.meta_model, model.weights)
        embedding = model.meta_model.get_input_embeddings().weight

        def read(name: str) -> torch.Tensor:
            weight = stored[name]
            if name in tensors and tensors[name] is embedding and len(weight) > len(embedding):
                problem = f"has {len(weight)} tokens, and this model has {len(embedding)}"
                remedy = "If its job added tokens, list the same ones in gpt.specialTokens"
                raise bad_data("initFrom", f"it {problem}. {remedy}")
            return model.with_new_rows(weight, tensors[name].shape) if name in tensors else weight

        return LazyWeights(stored, read)

    def _read_adapter(self, folder: Path) -> Weights:
        """Return the weights of the base that an adapter names, with the adapter merged in."""
        saved = SavedAdapter("initFrom", folder, self.model.model_name, is_plain=False)
        if not saved.modules(LORA_B):
            raise saved.error("has no adapter_model.safetensors")
        revision = saved.config.get("revision")
        pinned = self.context.pins.get(f"gpt.model.pretrained={saved.base}")
        if (folder / "config.json").exists():  # as transformers does
            base_folder = folder
        elif self.model.folder and pinned and revision in (None, pinned):
            base_folder = self.model.folder
        else:
            try:
                context = dataclasses.replace(self.context, pins={})
                base_folder = hub.fetch(
                    "initFrom", str(saved.base), context, revision, weights=True
                )
            except JobError as error:
                if error.failure.reason != failures.INVALID_DATA:
                    raise
                remedy = "Set gpt.model.pretrained to its base, and gpt.lora.adapter to it instead"
                problem = f"is an adapter for {saved.base}, which was not found"
                raise saved.error(f"{problem}. {remedy}") from error
        base = self._read_model(base_folder)
        adapter = lora.Adapter("initFrom", Lora(), self.model.meta_model, saved)
        quantization = Quantization.of_adapter(saved.folder, self.model.meta_model)

        def read(name: str) -> torch.Tensor:
            weight = quantization.rounded(name, base[name]) if quantization else base[name]
            return adapter.with_saved(name, weight)

        return LazyWeights(base, read)

    def _write_base(self, folder: Path, weights: Weights) -> None:
        tensors = self.saved_tensors(weights, dtype=None)
        write_weights(tensors, folder, local_ranks=self.context.local_ranks)
        self._save_configs(folder, torch.float32)

    def _save_configs(self, folder: Path, dtype: torch.dtype) -> None:
        model = self.model
        model.tokens.save(folder)
        for file in model.folder.glob("*processor_config.json") if model.folder else ():
            shutil.copyfile(file, folder / file.name)
        if model.folder and not model.tokenizer.chat_template:  # only the processor has one
            for file in model.folder.glob("chat_template.json"):
                shutil.copyfile(file, folder / file.name)
        save_config(model.meta_model, folder, dtype, model.folder, model.config)

    def _in_storage(self, folder: Path) -> str:
        """Return a folder's path as `pretrained` takes it: from the storage root, if under it."""
        if is_url(location := transfer.stored_location(folder)):
            return location
        path, root = Path(location).resolve(), self.context.storage.resolve()
        return str(path.relative_to(root) if path.is_relative_to(root) else path)
