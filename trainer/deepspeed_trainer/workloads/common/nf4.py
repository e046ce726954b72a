"""Frozen linear layers in 4-bit NormalFloat (Dettmers et al., 2023), on bitsandbytes' kernels.

bitsandbytes' own layer keeps its scales outside its parameter, where no engine would broadcast or
partition them. Here a weight is one parameter of bytes: its 4-bit codes, and then its fp32 scales.
"""

import functools
import importlib
import logging
import sys
import types
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

BLOCK_SIZE = 64  # weights that share a scale
_CODE_BYTES, _SCALE_BYTES = BLOCK_SIZE // 2, 4  # of a block


@functools.cache
def import_bitsandbytes() -> Any:
    """Import bitsandbytes. Call this before peft adds an adapter, which would import it too.

    On some CPUs the import would download and run an inference kernel from the Hugging Face Hub.
    """
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it warns of the missing kernel
    modules: dict[str, Any] = sys.modules
    kernels = modules.get("kernels")
    modules["kernels"], logger.disabled = None, True
    try:
        with torch.device("cpu"):
            return importlib.import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})
        logger.disabled = False


def matrix_shape(layer: nn.Module) -> torch.Size:
    """Return a linear layer's outputs and inputs."""
    if isinstance(layer, Conv1D):
        return torch.Size([layer.nf, layer.nx])
    assert isinstance(layer, nn.Linear)
    return torch.Size([layer.out_features, layer.in_features])


def pack(matrix: torch.Tensor) -> torch.Tensor:
    """Quantize a matrix. One that `unpack` returned in fp32 loses nothing."""
    import_bitsandbytes()
    padded = nn.functional.pad(matrix.reshape(-1), (0, -matrix.numel() % BLOCK_SIZE))
    codes, scales = torch.ops.bitsandbytes.quantize_4bit(padded, BLOCK_SIZE, "nf4", torch.uint8)
    return torch.cat([codes.flatten(), scales.view(torch.uint8)])


def unpack(packed: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """Dequantize a matrix of this shape."""
    blocks = len(packed) // (_CODE_BYTES + _SCALE_BYTES)
    codes, scales = packed.split([blocks * _CODE_BYTES, blocks * _SCALE_BYTES])
    values: torch.Tensor = torch.ops.bitsandbytes.dequantize_4bit(
        codes[:, None], scales.view(torch.float32), BLOCK_SIZE, "nf4", (blocks, BLOCK_SIZE), dtype
    )
    return values.view(-1)[: shape.numel()].view(shape)


def convert(layer: Any) -> None:
    """Give a frozen Linear or Conv1D an uninitialized 4-bit weight in place of its own."""
    import_bitsandbytes()
    shape = matrix_shape(layer)
    blocks = -(-shape.numel() // BLOCK_SIZE)
    packed = torch.empty(blocks * (_CODE_BYTES + _SCALE_BYTES), dtype=torch.uint8)
    # ZeRO-3 partitions a parameter only when a module is constructed with it.
    (layer.weight,) = nn.ParameterList([nn.Parameter(packed, requires_grad=False)])
    layer.weight.unpacked_shape = shape[::-1] if isinstance(layer, Conv1D) else shape
    layer.forward = types.MethodType(_forward, layer)


def matrix(layer: Any) -> torch.Tensor:
    """Return an fp32 copy of any linear layer's weight, with a row for each output."""
    weight: torch.Tensor = layer.weight.detach()
    if weight.dtype == torch.uint8:
        return unpack(weight, matrix_shape(layer), torch.float32)
    return (weight.T if isinstance(layer, Conv1D) else weight).to(torch.float32, copy=True)


def _forward(layer: Any, inputs: torch.Tensor) -> Any:
    device = inputs.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        inputs = inputs.to(torch.get_autocast_dtype(device))
    shape = matrix_shape(layer)
    return _Linear.apply(inputs, layer.weight, layer.bias, shape)  # type: ignore[no-untyped-call]


class _Linear(torch.autograd.Function):
    """Dequantizes the weight again in the backward pass, where autograd would keep it."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, packed: torch.Tensor, bias: Any, shape: torch.Size
    ) -> torch.Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = shape
        return nn.functional.linear(inputs, unpack(packed, shape, inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (packed,) = ctx.saved_tensors
        return gradient @ unpack(packed, ctx.shape, gradient.dtype), None, None, None
