"""The `vlm` workload for a whole pretrained model."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from deepspeed_trainer.config.vlm import Vlm
from deepspeed_trainer.contracts import Context, Samples, Segment, Tensors
from deepspeed_trainer.data import preview
from deepspeed_trainer.workloads.common import pretrained
from deepspeed_trainer.workloads.common.causal_lm.flops import count_flops
from deepspeed_trainer.workloads.vlm.conversational import Conversational
from deepspeed_trainer.workloads.vlm.conversations import Encoder
from deepspeed_trainer.workloads.vlm.flops import Flops
from deepspeed_trainer.workloads.vlm.pretrained.encoder import ProcessorEncoder
from deepspeed_trainer.workloads.vlm.pretrained.model import ImageTextModel, part_of
from deepspeed_trainer.workloads.vlm.pretrained.samples import ProcessedConversations


class VlmWorkload(Conversational):
    """Fine-tunes an image-text model of transformers, through its own processor."""

    _language: ImageTextModel

    def __init__(self, options: Vlm, context: Context) -> None:
        super().__init__(options, context)
        self._language = ImageTextModel(options, context)

    def model_fingerprints(self) -> dict[str, str]:
        return self._language.fingerprints()

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        inputs, targets = preview.inputs_and_targets(tensors)
        end = int(tensors["chosen"][-1]) + 1  # a blank image may follow
        shown = [preview.IMAGE_TOKEN if t == self._image_token else t for t in inputs[:end]]
        return preview.segments(self._language.tokenizer, shown, targets[:end])

    def build_model(self) -> torch.nn.Module:
        model: torch.nn.Module = self._language.build()
        return model

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        return self._language.initial_weight(name, shape)

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        others = {name: tensor for name, tensor in tensors.items() if name != "inputs"}
        if tensors["inputs"].is_meta and self.options.is_frozen("vision"):
            # For an estimate of memory. The encoders need real values, and a frozen one keeps no
            # activations.
            others = {name: tensors[name] for name in ("targets", "chosen")}
        loss: torch.Tensor = model(input_ids=tensors["inputs"], use_cache=False, **others)
        return loss

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._language.exported_weight(name, weights)

    def saved_tensors(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> Iterable[tuple[str, torch.Tensor]]:
        assert self._language.weights
        return self._language.weights.saved(weights, dtype)

    def finish_export(
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        model = self._language
        pretrained.save_config(model.meta_model, folder, dtype, model.folder)
        model.processor.save(folder)
        model.tokens.save(folder)

    def read_export(self, folder: Path) -> Mapping[str, torch.Tensor] | None:
        if not (folder / "config.json").exists():
            return None
        return pretrained.read_export(folder, self._language.meta_model, self._language.weights)

    @property
    def _image_token(self) -> int:
        return self._language.processor.image_token

    def _check(self) -> None:
        self._language.check()

    def _encoder(self) -> tuple[Encoder, object]:
        encoder = ProcessorEncoder(self._language.processor, self._language.eos_token_ids)
        return encoder, self.options.image_processor

    def _samples(self, name: str) -> Samples:
        return ProcessedConversations(
            field=name,
            cache=self._caches[name],
            processor=self._language.processor,
            flops=self._flops,
        )

    @cached_property
    def _flops(self) -> Flops:
        """Count the language model, and the encoder's matrices for each value of the pixels."""
        with torch.device("meta"):
            model = self._language.build()
            matrices = [
                module.weight
                for name, module in model.named_modules()
                if isinstance(module, torch.nn.Linear | torch.nn.Conv2d | torch.nn.Conv3d)
                and part_of(f"{name}.") == "vision"
            ]
            trains_vision = not self.options.is_frozen("vision")
            trains_inputs = trains_vision or not self.options.is_frozen("connector")
            text = count_flops(model, self.context.recomputes, trains_inputs)
        patch_values = matrices[0].shape[1:].numel()
        forward = 2 * sum(matrix.numel() for matrix in matrices) / patch_values
        per_value = 3 * forward if trains_vision else forward
        recomputed = forward if trains_vision and self.context.recomputes else 0
        return Flops(text, per_value, per_value + recomputed)
