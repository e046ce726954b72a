"""The `vlm` workload: a language model learns to answer questions about images and videos."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.contracts import Context, Layer, Samples, Segment, Tensors
from deepspeed_trainer.data import preview
from deepspeed_trainer.weights import LazyWeights
from deepspeed_trainer.workloads.common import lora
from deepspeed_trainer.workloads.common.causal_lm import attention, layers
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.vlm import conversations, exports
from deepspeed_trainer.workloads.vlm.conversational import TRAINING, Conversational
from deepspeed_trainer.workloads.vlm.flops import Flops, count_flops
from deepspeed_trainer.workloads.vlm.model import VisionLanguageModel
from deepspeed_trainer.workloads.vlm.samples import MediaConversations
from deepspeed_trainer.workloads.vlm.vision_encoder import VisionEncoder

_LANGUAGE = "language."
_COST_SAMPLES = 256  # used to estimate the cost of a pipeline's layers


class VlmWorkload(Conversational):
    """Trains a vision-language model on conversations about images and videos."""

    def __init__(self, options: Vlm, context: Context) -> None:
        super().__init__(options, context)
        self._vision = VisionEncoder(options, context)
        self._language = LanguageModel(
            options, context, adapt_tokenizer=conversations.with_chat_template
        )

    def model_fingerprints(self) -> dict[str, str]:
        return self._vision.fingerprints() | self._language.fingerprints()

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        inputs, targets = preview.inputs_and_targets(tensors)
        for place in tensors["places"].tolist():
            inputs[place] = preview.IMAGE_TOKEN
        return preview.segments(self._language.tokenizer, inputs, targets)

    def build_model(self) -> VisionLanguageModel:
        model = VisionLanguageModel(self._vision.design, self._language.build())
        attention.enable(model.language)  # it needs no mask, for which the host would wait
        for name, parameter in model.named_parameters():
            if not name.startswith(_LANGUAGE):
                parameter.requires_grad_(self._vision.is_trained(name))
            elif self.options.is_frozen("language") and lora.base_name(name):
                parameter.requires_grad_(False)
        return model

    def layers(self, model: Any) -> list[Layer]:
        def embed(_: object, tensors: Tensors) -> Any:
            return model.embed(tensors["inputs"], tensors["pixels"], tensors["places"])

        cached = self._caches[TRAINING]
        stride = -(-len(cached.lengths) // _COST_SAMPLES)
        subset = [cached[index] for index in range(0, len(cached.lengths), stride)]
        images = sum(file.images for sample in subset for file in sample.media) / len(subset)
        targets = sum(sample.loss_mask.sum() for sample in subset)
        tokens = sum(len(sample.tokens) for sample in subset)
        parts = [model.vision, model.connector, model.language.get_input_embeddings()]
        decoder = layers.decoder_layers(
            model.language, length=round(cached.lengths.mean()), target_fraction=targets / tokens
        )
        return [Layer(parts, embed, images * self._flops.per_image), *decoder]

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        if name.startswith(_LANGUAGE):
            return self._language.initial_weight(name.removeprefix(_LANGUAGE), shape)
        return self._vision.initial_weight(name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        loss: torch.Tensor = model(**tensors)
        return loss

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        if not name.startswith(_LANGUAGE):
            return weights[name]
        names = (n.removeprefix(_LANGUAGE) for n in weights if n.startswith(_LANGUAGE))
        language = LazyWeights(names, lambda key: weights[_LANGUAGE + key])
        return self._language.exported_weight(name.removeprefix(_LANGUAGE), language)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        exports.describe(folder, self._vision.design, self._language.config)
        self._language.tokens.save(folder)

    def _check(self) -> None:
        layers.check_supported(
            "vlm.language", self._language.config, self.options.data.sequence_length
        )
        self._language.check()
        self._vision.check()

    def _encoder(self) -> tuple[conversations.Encoder, object]:
        language, image_tokens = self._language, self._vision.design.image_tokens
        encoder = conversations.SampleEncoder(
            language.tokenizer, image_tokens, language.eos_token_ids, self.context.run_version
        )
        return encoder, image_tokens

    def _samples(self, name: str) -> Samples:
        return MediaConversations(
            field=name,
            cache=self._caches[name],
            design=self._vision.design,
            flops=self._flops,
            augmentations=self.options.data.augment,
            seed=self.context.seed,
            needs_pixels=self.context.stage.rank == 0,
        )

    @cached_property
    def _flops(self) -> Flops:
        with torch.device("meta"):
            return count_flops(
                self.build_model(), self._vision.design.image_size, self.context.recomputes
            )
