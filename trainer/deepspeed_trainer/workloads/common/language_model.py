"""The language model of `gpt` and `vlm`: its tokenizer, its first weights and its export."""

import copy
import shutil
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.gpt import Gpt, GptData
from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_spec
from deepspeed_trainer.data.text.tokenizers import (
    byte_tokenizer,
    load_tokenizer,
    vocabulary_digest,
)
from deepspeed_trainer.workloads.common import hub, initialization, lora
from deepspeed_trainer.workloads.common.pretrained import (
    PretrainedWeights,
    model_digest,
    save_config,
)
from deepspeed_trainer.workloads.gpt import architecture
from deepspeed_trainer.workloads.gpt.flops import Flops, count_flops
from dsjob_runtime.measuring.language_models import text_parts


class LanguageModel:
    """Each part is loaded when it is first needed. None needs the data."""

    def __init__(
        self, options: Gpt | Vlm, context: Context, completed: Callable[[Any], Any] = lambda t: t
    ) -> None:
        """`completed` may add to the tokenizer."""
        self._options, self._context, self._completed = options, context, completed
        if isinstance(options, Gpt):
            self._workload, self._field, self._settings = "gpt", "gpt.model", options.model
        else:
            self._workload, self._field, self._settings = "vlm", "vlm.language", options.language
        self._pretrained, self._tokenizer = (
            f"{self._field}.pretrained",
            f"{self._workload}.tokenizer",
        )

    @cached_property
    def tokenizer(self) -> Any:
        if name := self._options.tokenizer:
            tokenizer = load_tokenizer(
                self._tokenizer, hub.fetch(self._tokenizer, name, self._context)
            )
        else:
            tokenizer = (
                load_tokenizer(self._pretrained, self._folder) if self._folder else byte_tokenizer()
            )
        tokenizer.chat_template = self._options.data.chat_template or tokenizer.chat_template
        return self._completed(tokenizer)

    @cached_property
    def config(self) -> Any:
        if self._folder:
            return architecture.pretrained(self._pretrained, self._folder)
        data, sizes, vocabulary = self._options.data, self._settings.sizes, len(self.tokenizer)
        if isinstance(data, GptData) and data.synthetic and not self._options.tokenizer:
            vocabulary = data.synthetic.vocabulary
        assert sizes
        return architecture.llama(sizes, vocabulary, data.sequence_length, self.tokenizer)

    @cached_property
    def adapter(self) -> lora.Adapter | None:
        name, settings = self._settings.pretrained, self._options.lora
        revision = self._context.pins.get(f"{self._pretrained}={name}")
        if self._context.init_from:  # then that is what the addition belongs to
            name, revision = self._context.init_from, None
        return (
            lora.Adapter(f"{self._workload}.lora", settings, self._skeleton, name, revision)
            if settings
            else None
        )

    @cached_property
    def flops(self) -> Flops:
        with torch.device("meta"):
            return count_flops(self.build(), self._context.recomputes)

    def check(self) -> None:
        """Whatever can be wrong with it is found now, and its files are fetched."""
        text, length = self.config.get_text_config(), self._options.data.sequence_length
        if length > (positions := getattr(text, "max_position_embeddings", None) or length):
            problem = f"is {length}, and the model has {positions} positions"
            raise bad_spec(f"{self._workload}.data.sequenceLength", problem)
        if len(self.tokenizer) > text.vocab_size and self._options.tokenizer:
            problem = f"has {len(self.tokenizer)} tokens, and the model only {text.vocab_size}"
            raise bad_spec(self._tokenizer, problem)
        _ = self._weights, self.adapter

    def fingerprints(self) -> dict[str, str]:
        digests = {self._tokenizer: vocabulary_digest(self.tokenizer)}
        return digests | ({self._pretrained: model_digest(self._folder)} if self._folder else {})

    def build(self) -> Any:
        model = architecture.build(copy.deepcopy(self.config))
        if self.adapter:
            self.adapter.add_to(model)
        used = {p for part in text_parts(model) for p in part.parameters()}
        for parameter in set(model.parameters()) - used:
            parameter.requires_grad_(False)
        return model

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        if (plain := lora.plain_name(name)) is None:
            return lora.initial_weight(name, shape, self._context.seed)
        if self._weights:
            return self._weights.get(plain)
        return initialization.usual_weight(self._context.seed, name, shape)

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self.adapter.merged(name, weights) if self.adapter else weights[name]

    def describe(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        save_config(self._skeleton, folder, dtype)
        self.tokenizer.save_pretrained(folder)
        if self._folder and (generation := self._folder / "generation_config.json").exists():
            shutil.copyfile(generation, folder / generation.name)
        if self.adapter:
            self.adapter.write(folder / "adapter", weights)

    @cached_property
    def _folder(self) -> Path | None:
        return hub.fetch_model(self._field, self._settings, self._context)

    @cached_property
    def _skeleton(self) -> Any:
        config = copy.deepcopy(self.config)
        with torch.device("meta"):
            return architecture.build(config)

    @cached_property
    def _weights(self) -> PretrainedWeights | None:
        if not (self._folder and self._context.needs_weights):
            return None
        cache = self._context.cache / "converted"
        return PretrainedWeights(self._pretrained, self._folder, self._skeleton, cache)
