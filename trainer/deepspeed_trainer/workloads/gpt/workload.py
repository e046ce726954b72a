"""The `gpt` workload: a causal language model learns the next token of texts or of answers."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.gpt import Gpt
from deepspeed_trainer.contracts import Context, Layer, Samples, Tensors, Workload
from deepspeed_trainer.data.sources import find_parts
from deepspeed_trainer.data.text import corpus, tokenizing
from deepspeed_trainer.memory import free_memory
from deepspeed_trainer.weights import weight_files
from deepspeed_trainer.workloads.common import lora
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.common.losses import summed_cross_entropy
from deepspeed_trainer.workloads.gpt import layers, packing, predict, samples

_TRAINING, _VALIDATION = "gpt.data", "gpt.data.validationPath"


class GptWorkload(Workload):
    name = "gpt"
    weights_by_name = True
    options: Gpt

    def __init__(self, options: Gpt, context: Context) -> None:
        super().__init__(options, context)
        transformers.logging.disable_progress_bar()
        self._model = LanguageModel(options, context)

    def prepare(self) -> None:
        data, storage = self.options.data, self.context.storage
        # First, since a wrong path is quicker to find than a model is to download.
        found = find_parts(_TRAINING, data, storage, tokenizing.SUFFIXES)
        if self.context.stage.ranks > 1:
            layers.check_family("parallel.pipeline", self._model.config, data.sequence_length)
        self._model.check()
        tokenizer = self._model.tokenizer
        for name, sources in found.items():
            settings = [data.sequence_length, data.text_field, tokenizer.chat_template]
            origin = [*(source.stamp() for source in sources), self.model_fingerprints(), settings]
            if not corpus.is_cached(folder := self.context.cache / name, origin):
                parts = tokenizing.tokenize(sources, data, tokenizer)
                corpus.write(name, parts, len(tokenizer), data.sequence_length, folder, origin)

    def open(self) -> None:
        self._model.check()
        data = self.options.data
        parts = [_TRAINING] * (not data.synthetic) + [_VALIDATION] * bool(data.validation_path)
        self._corpora = {name: corpus.Corpus(self.context.cache / name) for name in parts}

    def data_fingerprints(self) -> dict[str, str]:
        return {name: tokens.digest for name, tokens in self._corpora.items()}

    def model_fingerprints(self) -> dict[str, str]:
        return self._model.fingerprints()

    def training_samples(self) -> Samples:
        if not (synthetic := self.options.data.synthetic):
            return self._samples(self._corpora[_TRAINING])
        vocabulary = self._model.config.get_text_config().vocab_size
        sizes = synthetic.samples, self.options.data.sequence_length, vocabulary
        return samples.RandomTokens(self._model.flops, *sizes, self.context.seed)

    def validation_samples(self) -> Samples | None:
        return self._samples(self._corpora[_VALIDATION]) if _VALIDATION in self._corpora else None

    def build_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._model.build()
        if self._packs:
            packing.enable(model)
        return model

    def layers(self, model: Any) -> list[Layer]:
        length = self.options.data.sequence_length
        return [layers.embedding_layer(model), *layers.later_layers(model, length)]

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        return self._model.initial_weight(name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        named = packing.arguments(tensors)
        if "chosen" in tensors:
            named["logits_to_keep"] = tensors["chosen"]
        logits = model(input_ids=tensors["inputs"], use_cache=False, **named).logits
        return summed_cross_entropy(logits, tensors["targets"])

    def exported_name(self, name: str) -> str | None:
        return lora.plain_name(name)

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._model.exported_weight(name, weights)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        self._model.describe(folder, weights, dtype)

    def conclude(self, model: Path) -> dict[str, Any]:
        """The sample comes from the export, as a user would load it."""
        if not (wanted := self.options.sample):
            return {}
        if 2 * sum(file.stat().st_size for file in weight_files(model)) > free_memory():
            raise MemoryError("the model is too large to write gpt.sample on one CPU")
        tokenizer, loaded = predict.load(model)
        is_chat = _TRAINING in self._corpora and self._corpora[_TRAINING].of_conversations
        given = predict.prompt_tokens(tokenizer, wanted.prompt, is_chat)
        torch.manual_seed(self.context.seed)
        chance = {"temperature": wanted.temperature} if wanted.temperature else {}
        tokens = loaded.generate(
            given, max_new_tokens=wanted.tokens, do_sample=bool(chance), **chance
        )
        written = tokens[0, given.shape[1] if is_chat else 0 :]
        return {"sample": tokenizer.decode(written, skip_special_tokens=True)}

    @property
    def _packs(self) -> bool:
        return not layers.why_not_plain(self._model.config, self.options.data.sequence_length)

    def _samples(self, tokens: corpus.Corpus) -> Samples:
        if tokens.of_conversations:
            kind = samples.PackedConversations if self._packs else samples.Conversations
            return kind(self._model.flops, tokens)
        return samples.PackedText(self._model.flops, tokens, self.options.data.sequence_length)
