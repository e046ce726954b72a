"""What a sample costs: 6 for each weight in a product, and 12 for each pair of tokens and each unit
of attention's width."""

from dataclasses import dataclass
from typing import Any

import torch

from deepspeed_trainer.contracts import Work


@dataclass(frozen=True)
class Flops:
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
        return Work(predictions, len(lengths), sum(lengths), model, hardware)


def count_flops(model: Any, recomputes: bool) -> Flops:
    config = model.config
    linears = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    inside = f"{model.base_model_prefix}."
    blocks = [m for name, m in linears.items() if name.startswith(inside) and "pooler" not in name]
    in_blocks, in_all = (sum(m.weight.numel() for m in some) for some in (blocks, linears.values()))
    in_head, layers = in_all - in_blocks, config.num_hidden_layers
    if groups := getattr(config, "num_hidden_groups", None):  # ALBERT's layers share weights
        in_blocks *= layers / groups

    # PyTorch runs a block again only as far as the last value that its backward pass needs.
    ends_with_product = "prelayernorm" in inside and not config.hidden_dropout_prob
    again = in_blocks - ends_with_product * layers * blocks[-1].weight.numel()
    pairs = 12 * layers * config.hidden_size
    return Flops(6 * in_blocks, pairs, 6 * in_head, 2 * again if recomputes else None)
