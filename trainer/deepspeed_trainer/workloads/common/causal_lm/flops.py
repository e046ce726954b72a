"""FLOPs of a causal language model by sequence length, with and without recomputation."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from deepspeed_trainer import compat
from dsjob_runtime.perf.language_models import (
    Formula,
    attention_flops,
    inference_flops,
    products,
    training_flops,
)

_ZERO = Formula(0, {})


@dataclass(frozen=True)
class Flops:
    """Formulas for the FLOPs of one training sample."""

    model: Formula  # zero if unknown
    recomputed: Formula | None  # None if unknown
    per_logits: float = 0  # the output head's share of `model`, per token
    skips_logits: bool = True  # whether a packed batch computes only those that it needs

    def hardware(self, length: int) -> float:
        """Return a sample's FLOPs including recomputation, or 0 if unknown."""
        return self.model(length) + self.recomputed(length) if self.recomputed else 0

    def packed(self, lengths: list[int], targets: int) -> tuple[float, float]:
        """Return the model FLOPs and hardware FLOPs of a packed batch.

        Nothing is padded, and only targets need logits.
        """
        saved = (sum(lengths) - targets) * self.per_logits
        model = sum(map(self.model, lengths)) - saved
        if not self.recomputed:
            return model, 0
        return model, sum(map(self.hardware, lengths)) - (saved if self.skips_logits else 0)

    def plus(self, other: "Flops") -> "Flops":
        """Return the FLOPs with those of a forward pass on the same tokens, unless unknown."""
        if not self.model.per_token:
            return self
        own, others = self.model.per_pair, other.model.per_pair
        per_pair = {window: own.get(window, 0) + others.get(window, 0) for window in own | others}
        model = Formula(self.model.per_token + other.model.per_token, per_pair)
        return dataclasses.replace(self, model=model, per_logits=self.per_logits + other.per_logits)


def forward_flops(model: Any) -> Flops:
    """Return the formulas of a pass with no gradients."""
    return Flops(inference_flops(model), _ZERO, 2 * model.get_output_embeddings().weight.numel())


def count_flops(model: Any, recomputes: bool, input_requires_grad: bool = False) -> Flops:
    """Derive the formulas from `model`, which is on the meta device and can't be reused."""
    if not (formula := training_flops(model, input_requires_grad)):
        return Flops(_ZERO, None)
    head = model.get_output_embeddings().weight
    per_logits = head.numel() * (6 if head.requires_grad else 4)
    is_tiled = any(hasattr(module, "tiles") for module in model.modules())
    recomputed = _recomputed_flops(model, recomputes) if recomputes or is_tiled else _ZERO
    return Flops(formula, recomputed, per_logits)


def _recomputed_flops(model: Any, checkpoints_blocks: bool) -> Formula | None:
    """Measure what checkpointing and tiling recompute, by tracing a backward pass.

    PyTorch reruns a block only up to the last value that the backward pass needs. That skips a
    Llama block's largest matrix but nothing in a Gemma block, so no formula fits all.
    """
    config = model.config.get_text_config()
    weights: list[float] = []
    tiles = {part: m.tiles for m in model.modules() if hasattr(m, "tiles") for part in m.modules()}

    def record(module: torch.nn.Module, *_: object) -> None:
        weights.extend(used / tiles.get(module, 1) for _, used in products(module, config))

    try:
        if checkpoints_blocks:
            # PyTorch 2.10 would object that a tile's placeholder is recomputed on another device.
            options = {"use_reentrant": False, "determinism_check": "none"}
            compat.activation_checkpointing_enable(model, options)
        tokens = torch.zeros(1, 2, dtype=torch.long)
        mask = torch.ones(1, 1, 2, 2, dtype=torch.bool)
        logits = model.train()(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        for module in model.modules():
            module.register_forward_hook(record)
        logits.sum().backward()
    except Exception:  # some models need real values, such as an MoE router
        return None
    attention = attention_flops(config, forward_only=config.num_hidden_layers)
    return Formula(2 * sum(weights), attention if checkpoints_blocks else {})
