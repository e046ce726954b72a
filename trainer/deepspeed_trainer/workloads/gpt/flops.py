"""What a sample costs, by its length: the model's own FLOPs, and those of recomputing."""

from dataclasses import dataclass
from typing import Any

import torch

from dsjob_runtime.measuring.language_models import (
    Formula,
    attention_flops,
    products,
    training_flops,
)

_NOTHING = Formula(0, {})


@dataclass(frozen=True)
class Flops:
    model: Formula  # of no FLOPs if they are not known
    recomputed: Formula | None  # None if that is not known
    per_logits: float = 0  # a token's part of `model` that is the head's

    def of_hardware(self, length: int) -> float:
        return self.model(length) + self.recomputed(length) if self.recomputed else 0

    def of_packed(self, lengths: list[int], targets: int) -> tuple[float, float]:
        """The model's and the hardware's. Only attention is padded; only targets have logits."""
        spared = (sum(lengths) - targets) * self.per_logits
        model = sum(map(self.model, lengths)) - spared
        if not self.recomputed:
            return model, 0
        padding = len(lengths) * max(lengths) - sum(lengths)
        spared += padding * (self.model.per_token + self.recomputed.per_token)
        return model, len(lengths) * self.of_hardware(max(lengths)) - spared


def count_flops(model: Any, recomputes: bool, learning: bool = False) -> Flops:
    """`model` is on the meta device, and is spent afterwards."""
    if not (formula := training_flops(model, learning)):
        return Flops(_NOTHING, None)
    head = model.get_output_embeddings().weight
    per_logits = head.numel() * (6 if head.requires_grad else 4)
    return Flops(formula, _recomputed(model) if recomputes else _NOTHING, per_logits)


def _recomputed(model: Any) -> Formula | None:
    """PyTorch runs a block again only as far as the last value that its backward pass needs, which
    leaves out a Llama block's largest matrix and nothing of a Gemma's. So we see what runs."""
    config, weights = model.config.get_text_config(), list[float]()

    def note(module: torch.nn.Module, *_: object) -> None:
        weights.extend(used for _, used in products(module, config))

    try:
        model.activation_checkpointing_enable({"use_reentrant": False})
        tokens, mask = torch.zeros(1, 2, dtype=torch.long), torch.ones(1, 1, 2, 2, dtype=torch.bool)
        logits = model.train()(input_ids=tokens, attention_mask=mask, use_cache=False).logits
        for module in model.modules():
            module.register_forward_hook(note)
        logits.sum().backward()
    except Exception:  # some models need real values, as a mixture does to choose its experts
        return None
    return Formula(2 * sum(weights), attention_flops(config, forward_only=config.num_hidden_layers))
