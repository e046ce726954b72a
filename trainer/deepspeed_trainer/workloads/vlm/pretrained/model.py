"""A whole image-text model: a language model whose own class also encodes the images."""

import copy
import re
from functools import cached_property
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from deepspeed_trainer.config.vlm import Part, Vlm
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.workloads.common import processors
from deepspeed_trainer.workloads.common.causal_lm import head
from deepspeed_trainer.workloads.common.language_model import LanguageModel
from deepspeed_trainer.workloads.common.pretrained import read_config
from deepspeed_trainer.workloads.vlm.pretrained.processor import FIELD, Processor
from dsjob_runtime.perf.language_models import text_parts

# Families differ in what their inputs mean, so only those that are tested are accepted.
MODEL_TYPES = (
    "gemma3",
    "gemma4",
    "idefics3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_5",
    "smolvlm",
)
_CONNECTOR = re.compile(r"merger|connector|multi_modal_projector|embed_vision")
_VISION = re.compile(r"\.(visual|vision_tower|vision_model)\.(?!head\.)")  # that head is unused


class ImageTextModel(LanguageModel):
    """Builds the model of `vlm.pretrained`. LoRA adapts its language model."""

    def __init__(self, options: Vlm, context: Context) -> None:
        super().__init__(options, context)
        self._vlm = options

    @cached_property
    def processor(self) -> Processor:
        assert self.folder
        return Processor(self.folder, self.base_config, self._vlm.image_processor)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = self.processor.tokenizer
        tokenizer.chat_template = self._vlm.data.chat_template or tokenizer.chat_template
        if not tokenizer.chat_template:
            raise bad_spec("vlm.data.chatTemplate", f"is required, because {FIELD} has none")
        return tokenizer

    def check(self) -> None:
        super().check()
        if not self._cross_entropy:
            raise bad_data(FIELD, "its loss can't be computed from its head's output alone")

    def fingerprints(self) -> dict[str, str]:
        assert self.folder
        return super().fingerprints() | {FIELD: processors.digest_with_model(self.folder)}

    def build(self) -> Any:
        """Build the model with uninitialized weights. Other towers, as for audio, are frozen."""
        model = self._new_model(self.config)
        if self.adapter:
            self.adapter.add_to(model, self.tokens.trained)
        elif self._vlm.is_frozen("language"):
            model.requires_grad_(False)
        head.fuse(model, self._cross_entropy)
        in_text = {parameter for part in text_parts(model) for parameter in part.parameters()}
        for name, parameter in model.named_parameters():
            if parameter not in in_text:
                part = part_of(name)
                parameter.requires_grad_(bool(part and not self._vlm.is_frozen(part)))
        return model

    @cached_property
    def base_config(self) -> Any:
        assert self.folder
        config = read_config(FIELD, self.folder)
        if config.model_type not in MODEL_TYPES:
            problem = f"it is a {config.model_type}, and not one of {', '.join(MODEL_TYPES)}"
            raise bad_data(FIELD, problem)
        return config

    def _new_model(self, config: Any) -> Any:
        with no_init_weights():
            model = transformers.AutoModelForImageTextToText.from_config(
                copy.deepcopy(config), dtype=torch.float32
            )
        model.tie_weights()
        return model


def part_of(name: str) -> Part | None:
    """Return the part that a weight outside the language model belongs to, if images reach it."""
    if _CONNECTOR.search(name):  # first, because Qwen's is inside its encoder
        return "connector"
    return "vision" if _VISION.search(name) else None
