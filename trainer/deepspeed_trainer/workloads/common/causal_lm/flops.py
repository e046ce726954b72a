"""FLOPs of a causal language model by sequence length, with and without recomputation."""

from dataclasses import dataclass
from typing import Any

import torch

from dsjob_runtime.perf.language_models import (
    Formula,
    attention_flops,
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

    def hardware(self, length: int) -> float:
        """Return a sample's FLOPs including recomputation, or 0 if unknown."""
        return self.model(length) + self.recomputed(length) if self.recomputed else 0

    def packed(self, lengths: list[int], targets: int) -> tuple[float, float]:
        """Return the model FLOPs and hardware FLOPs of a packed batch.

        Only attention is padded, and only targets have logits.
        """
        saved = (sum(lengths) - targets) * self.per_logits
        model = sum(map(self.model, lengths)) - saved
        if not self.recomputed:
            return model, 0
        padding = len(lengths) * max(lengths) - sum(lengths)
        saved += padding * (self.model.per_token + self.recomputed.per_token)
        return model, len(lengths) * self.hardware(max(lengths)) - saved


def count_flops(model: Any, recomputes: bool, input_requires_grad: bool = False) -> Flops:
    """Derive the formulas from `model`, which is on the meta device and can't be reused."""
    if not (formula := training_flops(model, input_requires_grad)):
        return Flops(_ZERO, None)
    head = model.get_output_embeddings().weight
    per_logits = head.numel() * (6 if head.requires_grad else 4)
    return Flops(formula, _recomputed_flops(model) if recomputes else _ZERO, per_logits)


def _recomputed_flops(model: Any) -> Formula | None:
    """Measure what activation checkpointing recomputes, by tracing a backward pass.

    PyTorch reruns a block only up to the last value that the backward pass needs. That skips a
    Llama block's largest matrix but nothing in a Gemma block, so no formula fits all.
    """
    config = model.config.get_text_config()
    weights: list[float] = []

    def record(module: torch.nn.Module, *_: object) -> None:
        weights.extend(used for _, used in products(module, config))

    try:
        model.activation_checkpointing_enable({"use_reentrant": False})
        tokens = torch.zeros(1, 2, dtype=torch.long)
        mask = torch.ones(1, 1, 2, 2, dtype=torch.bool)
        logits = model.train()(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        for module in model.modules():
            module.register_forward_hook(record)
        logits.sum().backward()
    except Exception:  # some models need real values, such as an MoE router
        return None
    return Formula(2 * sum(weights), attention_flops(config, forward_only=config.num_hidden_layers))
