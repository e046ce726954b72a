"""The `vlm` workload: a language model learns to answer questions about images and videos."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.contracts import Context, Layer, Samples, Tensors, Workload
from deepspeed_trainer.data import records
from deepspeed_trainer.data.sources import find_parts
from deepspeed_trainer.data.text.corpus import is_cached
from deepspeed_trainer.workloads.common import lora
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.common.losses import summed_cross_entropy
from deepspeed_trainer.workloads.gpt import layers
from deepspeed_trainer.workloads.vlm import dialogues, exports, store
from deepspeed_trainer.workloads.vlm.flops import Flops, count_flops
from deepspeed_trainer.workloads.vlm.network import VisionLanguageModel
from deepspeed_trainer.workloads.vlm.samples import Dialogues
from deepspeed_trainer.workloads.vlm.vision_encoder import Sight

_TRAINING, _VALIDATION = "vlm.data", "vlm.data.validationPath"
_LANGUAGE = "language."
_TYPICAL = 256  # samples, by which a layer's cost is estimated


class VlmWorkload(Workload):
    name = "vlm"
    weights_by_name = True
    options: Vlm

    def __init__(self, options: Vlm, context: Context) -> None:
        super().__init__(options, context)
        transformers.logging.disable_progress_bar()
        self._sight = Sight(options, context)
        self._language = LanguageModel(options, context, dialogues.with_chat)

    def prepare(self) -> None:
        data, storage = self.options.data, self.context.storage
        # First, since a wrong path is quicker to find than a model is to download.
        found = find_parts(_TRAINING, data, storage, records.SUFFIXES)
        self._check()
        tokenizer, tokens = self._language.tokenizer, self._sight.design.image_tokens
        writer = dialogues.Writer(tokenizer, tokens)
        for name, sources in found.items():
            settings = [
                data.sequence_length,
                data.frames,
                data.media_root,
                tokenizer.chat_template,
                tokens,
            ]
            origin = [*(source.stamp() for source in sources), self.model_fingerprints(), settings]
            if not is_cached(folder := self.context.cache / name, origin):
                store.write(name, sources, data, storage, writer, folder, origin)

    def open(self) -> None:
        self._check()
        parts = [_TRAINING] + [_VALIDATION] * bool(self.options.data.validation_path)
        self._stores = {name: store.Store(self.context.cache / name) for name in parts}

    def data_fingerprints(self) -> dict[str, str]:
        return {name: stored.digest for name, stored in self._stores.items()}

    def model_fingerprints(self) -> dict[str, str]:
        return self._sight.fingerprints() | self._language.fingerprints()

    def training_samples(self) -> Samples:
        return self._samples(_TRAINING)

    def validation_samples(self) -> Samples | None:
        return self._samples(_VALIDATION).for_validation() if _VALIDATION in self._stores else None

    def build_model(self) -> VisionLanguageModel:
        model = VisionLanguageModel(self._sight.design, self._language.build())
        for name, parameter in model.named_parameters():
            if not name.startswith(_LANGUAGE):
                parameter.requires_grad_(self._sight.is_trained(name))
            elif self.options.is_frozen("language") and lora.plain_name(name):
                parameter.requires_grad_(False)
        return model

    def layers(self, model: Any) -> list[Layer]:
        def embed(_: object, tensors: Tensors) -> Any:
            return model.embed(tensors["inputs"], tensors["pixels"], tensors["places"])

        stored = self._stores[_TRAINING]
        some = [
            stored[n] for n in range(0, len(stored.lengths), -(-len(stored.lengths) // _TYPICAL))
        ]
        images = sum(medium.images for sample in some for medium in sample.media) / len(some)
        answers = sum(s.learnt.sum() for s in some) / sum(len(s.tokens) for s in some)
        parts = [model.vision, model.connector, model.language.get_input_embeddings()]
        later = layers.later_layers(model.language, round(stored.lengths.mean()), answers)
        return [Layer(parts, embed, images * self._flops.per_image), *later]

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        if name.startswith(_LANGUAGE):
            return self._language.initial_weight(name.removeprefix(_LANGUAGE), shape)
        return self._sight.initial_weight(name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        logits = model(**{name: t for name, t in tensors.items() if name != "targets"})
        return summed_cross_entropy(logits, tensors["targets"])

    def exported_name(self, name: str) -> str | None:
        return lora.plain_name(name)

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._language.exported_weight(name, weights)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        exports.describe(folder, self._sight.design, self._language.config)
        self._language.tokenizer.save_pretrained(folder)

    def _check(self) -> None:
        layers.check_family(
            "vlm.language", self._language.config, self.options.data.sequence_length
        )
        self._language.check()
        self._sight.check()

    def _samples(self, name: str) -> Samples:
        parts = self._sight.design, self._flops, self.options.data.augment, self.context.seed
        return Dialogues(name, self._stores[name], *parts, sees=self.context.stage.rank == 0)

    @cached_property
    def _flops(self) -> Flops:
        with torch.device("meta"):
            return count_flops(
                self.build_model(), self._sight.design.image_size, self.context.recomputes
            )
