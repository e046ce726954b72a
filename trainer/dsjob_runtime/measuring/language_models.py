"""The FLOPs of training a causal language model of transformers, by PaLM's count.

A weight in a matrix product costs 2 for each token going forward, 2 for its input's gradient and 2
for its own. Attention costs 4 going forward, and 8 going back, for each pair of tokens and each
unit of its width, with no discount for the causal mask. A gradient that nothing needs is free.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

_BLOCK = re.compile(r".*?\.\d+\.")  # the start of the name of anything inside one


@dataclass(frozen=True)
class Formula:
    per_token: float
    per_pair: dict[int | None, float]  # by the window of attention, if it has one

    def __call__(self, length: int) -> float:
        pairs = sum(cost * min(length, window or length) for window, cost in self.per_pair.items())
        return float(length * (self.per_token + pairs))


def text_parts(model: Any) -> list[torch.nn.Module]:
    """All of it, unless it also has a tower for images or sound."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def training_flops(model: Any, learning: bool = False) -> Formula | None:
    """None for a mixture of which we can't tell how many experts a token meets. `learning` says
    that something before the model is trained."""
    config = model.config.get_text_config()
    experts = [_shape(weight) for name, weight in model.named_parameters() if ".experts." in name]
    if experts and not (_chosen_experts(config) and any(len(shape) == 3 for shape in experts)):
        return None
    per_token = 0.0
    idle_blocks: set[str] = set()
    for name, module in (named for part in text_parts(model) for named in part.named_modules()):
        for weight, used in products(module, config):
            per_token += used * 2 * (1 + learning + weight.requires_grad)
        if not learning:
            learning = any(weight.requires_grad for weight in module.parameters(recurse=False))
            block = set(_BLOCK.findall(f".{name}.")[:1])
            idle_blocks = idle_blocks - block if learning else idle_blocks | block
    return Formula(per_token, attention_flops(config, forward_only=len(idle_blocks)))


def products(module: torch.nn.Module, config: Any) -> Iterator[tuple[torch.Tensor, float]]:
    """A module's own matrices, and how many weights of each a token meets."""
    if isinstance(module, torch.nn.Embedding):  # a tied head is another module
        return
    chosen = _chosen_experts(config)
    for weight in module.parameters(recurse=False):
        if len(shape := _shape(weight)) > 1:
            is_experts = chosen and len(shape) == 3 and not isinstance(module, torch.nn.Conv1d)
            yield weight, math.prod(shape) * (chosen / shape[0] if is_experts else 1)


def attention_flops(config: Any, forward_only: int) -> dict[int | None, float]:
    """`forward_only` is the number of first layers that no gradient reaches."""
    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    window = getattr(config, "sliding_window", None)
    usual = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [usual] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": window}
    per_pair: dict[int | None, float] = dict.fromkeys(windows.values(), 0)
    for layer, kind in enumerate(kinds):
        if kind in windows:
            per_pair[windows[kind]] += width * (4 if layer < forward_only else 12)
    return per_pair


def _shape(weight: torch.Tensor) -> torch.Size:
    return getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 empties it


def _chosen_experts(config: Any) -> int:
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk")
    return next(filter(None, (getattr(config, name, 0) for name in names)), 0)
