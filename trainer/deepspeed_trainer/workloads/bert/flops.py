"""FLOPs of training an encoder.

A token costs 6 for each weight in a matmul. Attention costs 12 for each pair of tokens, layer and
hidden unit.
"""

from dataclasses import dataclass
from typing import Any

import torch

from deepspeed_trainer.contracts import Work


@dataclass(frozen=True)
class Flops:
    """The coefficients from which a batch's FLOPs follow."""

    per_token: float
    per_pair: float
    per_prediction: float
    recomputed_per_token: float | None  # None if nothing is recomputed

    def work(self, lengths: list[int], padded: int, predictions: int) -> Work:
        head = predictions * self.per_prediction
        model = head + sum(n * (self.per_token + n * self.per_pair) for n in lengths)
        per_token = self.per_token + padded * self.per_pair
        if self.recomputed_per_token is not None:
            per_token += self.recomputed_per_token + padded * self.per_pair / 3
        hardware = head + len(lengths) * padded * per_token
        return Work(
            weight=predictions,
            samples=len(lengths),
            tokens=sum(lengths),
            flops=model,
            hardware_flops=hardware,
        )


def count_flops(model: Any, recomputes: bool) -> Flops:
    config = model.config
    linears = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    prefix = f"{model.base_model_prefix}."
    blocks = [m for name, m in linears.items() if name.startswith(prefix) and "pooler" not in name]
    in_blocks = sum(module.weight.numel() for module in blocks)
    in_head = sum(module.weight.numel() for module in linears.values()) - in_blocks
    layers = config.num_hidden_layers
    if groups := getattr(config, "num_hidden_groups", None):  # ALBERT's layers share weights
        in_blocks *= layers / groups

    # PyTorch reruns a block only up to the last value that the backward pass needs.
    ends_with_matmul = "prelayernorm" in prefix and not config.hidden_dropout_prob
    recomputed = in_blocks
    if ends_with_matmul:
        recomputed -= layers * blocks[-1].weight.numel()
    return Flops(
        per_token=6 * in_blocks,
        per_pair=12 * layers * config.hidden_size,
        per_prediction=6 * in_head,
        recomputed_per_token=2 * recomputed if recomputes else None,
    )
