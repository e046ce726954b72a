"""Training FLOPs of a transformers causal language model, counted as in the PaLM paper.

Per token, a weight in a matmul costs 2 in the forward pass, 2 for the input's gradient and 2 for
the weight's. Attention costs 4 forward and 8 backward for each pair of tokens and each unit of its
width, with no discount for the causal mask. A gradient that nothing needs is not counted.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

_BLOCK = re.compile(r".*?\.\d+\.")  # the name prefix of a transformer block


@dataclass(frozen=True)
class Formula:
    """The FLOPs of one sequence as a function of its length."""

    per_token: float
    per_pair: dict[int | None, float]  # by attention window; None for full attention

    def __call__(self, length: int) -> float:
        pairs = sum(cost * min(length, window or length) for window, cost in self.per_pair.items())
        return float(length * (self.per_token + pairs))


def text_parts(model: Any) -> list[torch.nn.Module]:
    """Return the model's text modules: the whole model, unless it has a vision or audio tower."""
    if model.config.get_text_config() is model.config:
        return [model]
    return [model.get_decoder(), model.get_output_embeddings()]


def training_flops(model: Any, input_needs_grad: bool = False) -> Formula | None:
    """Return the model's formula, or None for an MoE model whose top-k is unknown.

    `input_needs_grad` is true if a module before the model is trained.
    """
    config = model.config.get_text_config()
    experts = [_shape(weight) for name, weight in model.named_parameters() if ".experts." in name]
    if experts and not (_experts_per_token(config) and any(len(shape) == 3 for shape in experts)):
        return None
    per_token = 0.0
    needs_grad = input_needs_grad  # whether the current module's input does
    frozen_blocks: set[str] = set()
    for name, module in (named for part in text_parts(model) for named in part.named_modules()):
        for weight, used in products(module, config):
            per_token += used * 2 * (1 + needs_grad + weight.requires_grad)
        if not needs_grad:
            needs_grad = any(weight.requires_grad for weight in module.parameters(recurse=False))
            block = set(_BLOCK.findall(f".{name}.")[:1])
            frozen_blocks = frozen_blocks - block if needs_grad else frozen_blocks | block
    return Formula(per_token, attention_flops(config, forward_only=len(frozen_blocks)))


def inference_flops(model: Any) -> Formula:
    """Return the formula of a forward pass alone."""
    config = model.config.get_text_config()
    modules = (module for part in text_parts(model) for module in part.modules())
    weights = sum(used for module in modules for _, used in products(module, config))
    return Formula(2 * weights, attention_flops(config, forward_only=config.num_hidden_layers))


def products(module: torch.nn.Module, config: Any) -> Iterator[tuple[torch.Tensor, float]]:
    """Yield a module's own weight matrices, each with the number of weights used per token."""
    if isinstance(module, torch.nn.Embedding):  # a tied head is another module
        return
    if isinstance(module, torch.nn.Linear) and type(module).__module__.startswith("bitsandbytes."):
        yield module.weight, module.in_features * module.out_features  # its weight is packed
        return
    top_k = _experts_per_token(config)
    for weight in module.parameters(recurse=False):
        if len(shape := _shape(weight)) > 1:
            is_experts = top_k and len(shape) == 3 and not isinstance(module, torch.nn.Conv1d)
            yield weight, math.prod(shape) * (top_k / shape[0] if is_experts else 1)


def attention_flops(config: Any, forward_only: int) -> dict[int | None, float]:
    """Return `Formula.per_pair`. No gradient reaches the first `forward_only` layers."""
    window = getattr(config, "sliding_window", None)
    default = "sliding_attention" if window else "full_attention"
    kinds = getattr(config, "layer_types", None) or [default] * config.num_hidden_layers
    windows = {"full_attention": None, "sliding_attention": window}
    per_pair: dict[int | None, float] = dict.fromkeys(windows.values(), 0)
    for layer, kind in enumerate(kinds):
        if kind in windows:
            cost = 4 if layer < forward_only else 12
            per_pair[windows[kind]] += cost * _attention_width(config, layer)
    return per_pair


def _attention_width(config: Any, layer: int) -> int:
    if getattr(config, "is_heterogeneous", False):  # as in Gemma 4, whose heads differ in size
        config = config.per_layer_config[layer]
    heads = getattr(config, "num_attention_heads", 0)
    return heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)


def _shape(weight: torch.Tensor) -> torch.Size:
    shape = getattr(weight, "ds_shape", weight.shape)  # ZeRO-3 empties it
    return getattr(weight, "unpacked_shape", shape)  # the trainer's 4-bit weights are flat


def _experts_per_token(config: Any) -> int:
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk")
    return next(filter(None, (getattr(config, name, 0) for name in names)), 0)
