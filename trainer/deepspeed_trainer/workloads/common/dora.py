"""DoRA (Liu et al., 2024): LoRA, with a trained magnitude for each row of the adapted weight.

peft's layer reads weights outside the modules that own them, where ZeRO-3 has released them, and
initializes the magnitudes from weights that are not loaded yet. This one computes the same, but its
parameter is the change of the magnitudes from the base's norms, and starts at zero.
"""

import types
from typing import Any

import torch
from torch import nn

from deepspeed_trainer.workloads.common import nf4

SUFFIX = ".magnitude_change.weight"  # of the parameter's name, after that of its layer

_MIN_NORM = 1e-12  # for a row of zeros


def add_to(layer: Any) -> None:
    """Turn one of peft's linear LoRA layers into a DoRA layer."""
    layer.magnitude_change = _MagnitudeChange(layer.out_features)
    for part in (layer.base_layer, layer.lora_A.default, layer.lora_B.default):
        part.register_forward_hook(_with_weights)
    layer.forward = types.MethodType(_forward, layer)


def norms(matrix: torch.Tensor) -> torch.Tensor:
    """Return the norm of each row, in fp32."""
    result: torch.Tensor = torch.linalg.vector_norm(matrix.float(), dim=1)
    return result


def rescaled(matrix: torch.Tensor, magnitudes: torch.Tensor) -> torch.Tensor:
    """Return a matrix whose rows have these norms."""
    return matrix * (magnitudes / norms(matrix).clamp(min=_MIN_NORM))[:, None]


class _MagnitudeChange(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(rows))

    def forward(self, base_norms: torch.Tensor) -> torch.Tensor:
        return base_norms + self.weight


def _with_weights(module: Any, _: object, output: torch.Tensor) -> tuple[Any, ...]:
    """Add constant copies of a linear layer's weight and bias to its output."""
    return output, nf4.matrix(module), None if module.bias is None else module.bias.clone()


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    scale, dropout = layer.scaling["default"], layer.lora_dropout.default
    result, weight, bias = layer.base_layer(inputs)
    product = result
    if layer.training and not isinstance(dropout, nn.Identity):
        inputs = dropout(inputs)
        product = layer.base_layer(inputs)[0]
    if bias is not None:
        product = product - bias.to(product.dtype)
    low_rank, a, _ = layer.lora_A.default(inputs)
    update, b, _ = layer.lora_B.default(low_rank)
    update, b = scale * update, scale * b

    # The squared norms of weight + b @ a, expanded so that no matrix of that size is made.
    base_norms = norms(weight)
    squares = base_norms.square() + ((2 * (weight @ a.T) + b @ (a @ a.T)) * b).sum(dim=1)
    ratio = layer.magnitude_change(base_norms) / squares.clamp(min=_MIN_NORM**2).sqrt()
    # The ratio is close to 1, so 16 bits keep more of its difference from 1.
    output: torch.Tensor = result + update + (ratio - 1).to(result.dtype) * (product + update)
    return output
