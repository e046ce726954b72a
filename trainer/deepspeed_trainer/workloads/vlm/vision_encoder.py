"""The vision encoder and the connector of a job: their configs and initial weights."""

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
from deepspeed_trainer.workloads.common import hub, seeded
from deepspeed_trainer.workloads.common.pretrained import (
    PretrainedWeights,
    model_digest,
    read_config,
)
from deepspeed_trainer.workloads.vlm.model import ENCODERS, Design, build_encoder

_VISION, _CONNECTOR = "vlm.vision.pretrained", "vlm.connector.pretrained"
_QFORMER = "connector.qformer."
_DEFAULT_IMAGE_SIZE = 224
_BERT_BASE = (12, 768, 12)  # layers, hidden size and heads
_CLIP_NORMALIZATION = {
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


class VisionEncoder:
    """Configures the vision encoder and the connector from a spec. Loads lazily."""

    def __init__(self, options: Vlm, context: Context) -> None:
        assert options.vision
        self._options, self._settings, self._context = options, options.vision, context

    @cached_property
    def design(self) -> Design:
        vision = self._vision_config()
        requested = self._settings.image_size
        resizes = isinstance(vision, transformers.Dinov2Config)  # it interpolates positions
        size = requested or (_DEFAULT_IMAGE_SIZE if resizes else vision.image_size)
        if not resizes and size != vision.image_size:
            raise bad_spec("vlm.vision.imageSize", f"this encoder takes only {vision.image_size}")
        if requested and size % vision.patch_size:
            raise bad_spec(
                "vlm.vision.imageSize", f"must be a multiple of the patch size, {vision.patch_size}"
            )
        normalization = _CLIP_NORMALIZATION | self._preprocessor_config()
        qformer, queries = self._qformer_config(vision.hidden_size)
        return Design(
            vision=vision,
            qformer=qformer,
            queries=queries,
            is_mlp=self._options.connector.type == "mlp",
            image_size=size,
            mean=normalization["image_mean"],
            deviation=normalization["image_std"],
            frames=self._options.data.frames,
        )

    def check(self) -> None:
        """Fetch and validate the pretrained weights, so that errors come early."""
        _ = self._weights

    def fingerprints(self) -> dict[str, str]:
        return {field: model_digest(folder) for field, folder in self._folders.items()}

    def is_trained(self, name: str) -> bool:
        # These don't affect the patch features, and an engine may wait for their gradients.
        is_clip = isinstance(self.design.vision, transformers.CLIPVisionConfig)
        if "mask_token" in name or (is_clip and "post_layernorm" in name):
            return False
        if self._settings.train_positions and "position_embedding" in name:
            return True
        part = next(part for prefix, part in _PARTS.items() if name.startswith(prefix))
        return not self._options.is_frozen(part)

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        for prefix, weights in self._weights.items():
            if name.startswith(prefix):
                return weights.get(name.removeprefix(prefix))
        if name == "connector.queries" and _CONNECTOR in self._folders:
            return WeightFiles(self._folders[_CONNECTOR])["query_tokens"]
        return seeded.normal_weight(self._context.seed, name, shape)

    def _preprocessor_config(self) -> dict[str, Any]:
        if _VISION not in self._folders:
            return {}
        file = self._folders[_VISION] / "preprocessor_config.json"
        return json.loads(file.read_bytes()) if file.exists() else {}

    def _vision_config(self) -> Any:
        settings = self._settings
        if sizes := settings.sizes:
            size = settings.image_size or _DEFAULT_IMAGE_SIZE
            return transformers.ViTConfig(
                **_size_kwargs(sizes), image_size=size, patch_size=settings.patch
            )
        full_config = read_config(_VISION, self._folders[_VISION])
        config = getattr(full_config, "vision_config", full_config)
        if type(config).__name__ not in ENCODERS:
            problem = "and must be a DINOv2, ViT, CLIP, SigLIP or BLIP-2"
            raise bad_data(_VISION, f"it is a {full_config.model_type}, {problem}")
        config.vision_use_head = False  # SigLIP's pooling head
        return config

    def _qformer_config(self, width: int) -> tuple[Any, int]:
        """Return the Q-Former's config and number of queries, or (None, 0) if there is none."""
        settings = self._options.connector
        if settings.type != "qformer":
            return None, 0
        if not settings.pretrained:
            no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
            sizes = _size_kwargs(settings.sizes or _BERT_BASE)
            config = transformers.Blip2QFormerConfig(
                **sizes, **no_dropout, encoder_hidden_size=width
            )
            return config, settings.queries
        full_config = read_config(_CONNECTOR, self._folders[_CONNECTOR])
        if not isinstance(full_config, transformers.Blip2Config):
            raise bad_data(_CONNECTOR, f"it is a {full_config.model_type}, and must be a BLIP-2")
        if (expected := full_config.qformer_config.encoder_hidden_size) != width:
            raise bad_spec(
                _CONNECTOR, f"it expects features of size {expected}, but the encoder gives {width}"
            )
        full_config.qformer_config.use_qformer_text_input = False
        return full_config.qformer_config, full_config.num_query_tokens

    @cached_property
    def _folders(self) -> dict[str, Path]:
        parts: dict[str, Pretrained] = {
            "vlm.vision": self._settings,
            "vlm.connector": self._options.connector,
        }
        found = {
            field: hub.fetch_model(field, part, self._context) for field, part in parts.items()
        }
        return {f"{field}.pretrained": folder for field, folder in found.items() if folder}

    @cached_property
    def _weights(self) -> dict[str, PretrainedWeights]:
        design = self.design
        if not self._context.needs_weights:
            return {}
        weights = {}
        for field, folder in self._folders.items():
            with torch.device("meta"):
                if field == _VISION:
                    model = build_encoder(design.vision)
                    prefix, saved_prefix = "vision.", "vision_model."
                else:
                    model = transformers.Blip2QFormerModel(design.qformer)
                    prefix, saved_prefix = _QFORMER, "qformer."
            weights[prefix] = PretrainedWeights(field, folder, model, prefix=saved_prefix)
        return weights


def _size_kwargs(sizes: tuple[int, int, int]) -> dict[str, int]:
    layers, hidden, heads = sizes
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": 4 * hidden,
    }
