"""The vision encoder and the connector that a job names: their design and their first weights."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from deepspeed_trainer.config.vlm import Part, Vlm
from deepspeed_trainer.config.workload import Pretrained
from deepspeed_trainer.contracts import Context
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.weights import WeightFiles
from deepspeed_trainer.workloads.common import hub, initialization
from deepspeed_trainer.workloads.common.pretrained import (
    PretrainedWeights,
    model_digest,
    read_config,
)
from deepspeed_trainer.workloads.vlm.network import ENCODERS, Design, build_encoder

_VISION, _CONNECTOR = "vlm.vision.pretrained", "vlm.connector.pretrained"
_QFORMER = "connector.qformer."
_USUAL_SIZE, _BERT_BASE = 224, (12, 768, 12)
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PARTS: dict[str, Part] = {
    "vision.": "vision",
    "connector.norm.": "qformer",
    _QFORMER: "qformer",
    "connector.queries": "queries",
    "connector.projection.": "projection",
}


class Sight:
    def __init__(self, options: Vlm, context: Context) -> None:
        self._options, self._context = options, context

    @cached_property
    def design(self) -> Design:
        vision, wanted = self._vision_config(), self._options.vision.image_size
        resizes = isinstance(vision, transformers.Dinov2Config)  # its positions, to any image's
        size = wanted or (_USUAL_SIZE if resizes else vision.image_size)
        if not resizes and size != vision.image_size:
            raise bad_spec("vlm.vision.imageSize", f"this encoder takes only {vision.image_size}")
        if wanted and size % vision.patch_size:
            raise bad_spec(
                "vlm.vision.imageSize", f"must be a multiple of the patch, {vision.patch_size}"
            )
        file = (
            self._folders[_VISION] / "preprocessor_config.json"
            if _VISION in self._folders
            else None
        )
        scale = _CLIP | (json.loads(file.read_bytes()) if file and file.exists() else {})
        qformer, queries = self._qformer_config(vision.hidden_size)
        is_mlp, frames = self._options.connector.type == "mlp", self._options.data.frames
        return Design(
            vision, qformer, queries, is_mlp, size, scale["image_mean"], scale["image_std"], frames
        )

    def check(self) -> None:
        _ = self._weights

    def fingerprints(self) -> dict[str, str]:
        return {field: model_digest(folder) for field, folder in self._folders.items()}

    def is_trained(self, name: str) -> bool:
        # These lead to no patch's features, and an engine may wait for their gradients.
        is_clip = isinstance(self.design.vision, transformers.CLIPVisionConfig)
        if "mask_token" in name or (is_clip and "post_layernorm" in name):
            return False
        if self._options.vision.train_positions and "position_embedding" in name:
            return True
        part = next(part for prefix, part in _PARTS.items() if name.startswith(prefix))
        return not self._options.is_frozen(part)

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        for prefix, weights in self._weights.items():
            if name.startswith(prefix):
                return weights.get(name.removeprefix(prefix))
        if name == "connector.queries" and _CONNECTOR in self._folders:
            return WeightFiles(self._folders[_CONNECTOR])["query_tokens"]
        return initialization.usual_weight(self._context.seed, name, shape)

    def _vision_config(self) -> Any:
        settings = self._options.vision
        if sizes := settings.sizes:
            size = settings.image_size or _USUAL_SIZE
            return transformers.ViTConfig(
                **_sized(sizes), image_size=size, patch_size=settings.patch
            )
        whole = read_config(_VISION, self._folders[_VISION])
        config = getattr(whole, "vision_config", whole)
        if type(config).__name__ not in ENCODERS:
            problem = "and must be a DINOv2, ViT, CLIP, SigLIP or BLIP-2"
            raise bad_data(_VISION, f"it is a {whole.model_type}, {problem}")
        config.vision_use_head = False  # SigLIP's
        return config

    def _qformer_config(self, width: int) -> tuple[Any, int]:
        settings = self._options.connector
        if settings.type != "qformer":
            return None, 0
        if not settings.pretrained:
            quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            sizes = _sized(settings.sizes or _BERT_BASE)
            return transformers.Blip2QFormerConfig(
                **sizes, **quiet, encoder_hidden_size=width
            ), settings.queries
        whole = read_config(_CONNECTOR, self._folders[_CONNECTOR])
        if not isinstance(whole, transformers.Blip2Config):
            raise bad_data(_CONNECTOR, f"it is a {whole.model_type}, and must be a BLIP-2")
        if (theirs := whole.qformer_config.encoder_hidden_size) != width:
            raise bad_spec(
                _CONNECTOR, f"it reads features of {theirs}, and the encoder gives {width}"
            )
        whole.qformer_config.use_qformer_text_input = False
        return whole.qformer_config, whole.num_query_tokens

    @cached_property
    def _folders(self) -> dict[str, Path]:
        parts: dict[str, Pretrained] = {
            "vlm.vision": self._options.vision,
            "vlm.connector": self._options.connector,
        }
        found = {
            field: hub.fetch_model(field, part, self._context) for field, part in parts.items()
        }
        return {f"{field}.pretrained": folder for field, folder in found.items() if folder}

    @cached_property
    def _weights(self) -> dict[str, PretrainedWeights]:
        design, weights = self.design, {}
        for field, folder in self._folders.items() if self._context.needs_weights else ():
            with torch.device("meta"):
                is_vision = field == _VISION
                model = (
                    build_encoder(design.vision)
                    if is_vision
                    else transformers.Blip2QFormerModel(design.qformer)
                )
            ours, theirs = ("vision.", "vision_model.") if is_vision else (_QFORMER, "qformer.")
            cache = self._context.cache / f"converted-{field}"
            weights[ours] = PretrainedWeights(field, folder, model, cache, prefix=theirs)
        return weights


def _sized(sizes: tuple[int, int, int]) -> dict[str, int]:
    layers, hidden, heads = sizes
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": 4 * hidden,
    }
