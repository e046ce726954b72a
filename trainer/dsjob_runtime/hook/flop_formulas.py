"""FLOP formulas (forward plus backward) for PyTorch's matrix products, by function name.

Each formula takes `needs_grad`, a predicate on tensors, then the call's result, then the call's
arguments.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

NeedsGrad = Callable[[Any], bool]

# Matrix products without a formula, and opaque third-party kernels.
_UNKNOWN = re.compile(
    r"mm_?(\.|$)|matmul|tensordot|multi_dot|^(bi)?linear|attention|attn|_cell$|conv(?!ert)"
)
_THIRD_PARTY_OPS = re.compile(r"torch\._ops\.(?!aten|c10d|_c10d|_dtensor|fsdp|profiler)")


def has_unknown_flops(function: Any, name: str) -> bool:
    """Return whether a call may do matrix products that no formula covers."""
    is_foreign = _THIRD_PARTY_OPS.match(getattr(function, "__module__", None) or "")
    return name not in FORMULAS and bool(is_foreign or _UNKNOWN.search(name))


def _product(needs_grad: NeedsGrad, terms: float, *operands: Any) -> float:
    """Count a multiply and an add per term, and the same again for each operand's gradient."""
    return 2.0 * terms * (1 + sum(map(needs_grad, operands)))


def _linear(
    needs_grad: NeedsGrad, out: Tensor, input: Tensor, weight: Tensor, bias: Any = None
) -> float:
    return _product(needs_grad, out.numel() * input.shape[-1], input, weight)


def _matmul(needs_grad: NeedsGrad, out: Tensor, left: Tensor, right: Tensor) -> float:
    return _product(needs_grad, out.numel() * left.shape[-1], left, right)


def _addmm(
    needs_grad: NeedsGrad, out: Tensor, _: Any, left: Tensor, right: Tensor, **__: Any
) -> float:
    return _matmul(needs_grad, out, left, right)


def _convolution(
    needs_grad: NeedsGrad, out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any
) -> float:
    return _product(needs_grad, out.numel() * math.prod(weight.shape[1:]), input, weight)


def _transposed(
    needs_grad: NeedsGrad, out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any
) -> float:
    return _convolution(needs_grad, input, input, weight)


def _einsum(needs_grad: NeedsGrad, out: Tensor, equation: str, *operands: Any) -> float:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if len(operands) == 1:
        return 0
    left, right = operands
    inputs, _, output = equation.replace(" ", "").partition("->")
    left_axes, right_axes = inputs.split(",")
    head, _, tail = left_axes.partition("...")
    sizes = dict(zip(head, left.shape, strict=False))
    sizes |= zip(reversed(tail), reversed(left.shape), strict=False)
    summed = [
        size for letter, size in sizes.items() if letter in right_axes and letter not in output
    ]
    return _product(needs_grad, out.numel() * math.prod(summed), left, right) if summed else 0


def _attention(
    needs_grad: NeedsGrad,
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *_: Any,
    **__: Any,
) -> float:
    pairs = math.prod(out.shape[:-1]) * key.shape[-2]
    scores = query if needs_grad(query) else key
    return _product(needs_grad, pairs * query.shape[-1], query, key) + _product(
        needs_grad, pairs * value.shape[-1], scores, value
    )


def _multi_head(
    needs_grad: NeedsGrad,
    out: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *rest: Any,
    **kwargs: Any,
) -> float:
    """Count torch.nn.MultiheadAttention, whose inputs are sequence-first at this point."""
    width = query.shape[-1]
    packed = rest[2]  # in_proj_weight
    projection = rest[8]  # out_proj_weight
    inputs = query, key, value
    weights = [kwargs[f"{x}_proj_weight"] if packed is None else packed for x in "qkv"]
    projected = list(zip(inputs, weights, strict=True))
    mixed = next(filter(needs_grad, [*inputs, *weights]), None)
    return (
        sum(_product(needs_grad, x.numel() * width, x, weight) for x, weight in projected)
        + 2 * _product(needs_grad, query.numel() * len(key), mixed, mixed)
        + _product(needs_grad, query.numel() * width, mixed, projection)
    )


def _recurrent(needs_grad: NeedsGrad, out: Any, input: Tensor, *rest: Any) -> float:
    """Count an RNN, which applies each weight matrix at each time step of each sequence."""
    is_packed = not isinstance(rest[2], bool)  # a packed sequence passes batch_sizes first
    _, weights, _, layers, _, _, is_bidirectional, *_ = rest[1:] if is_packed else rest
    matrices = [weight for weight in weights if weight.ndim == 2]
    steps = math.prod(input.shape[:-1])
    per_direction = len(matrices) // (layers * (2 if is_bidirectional else 1))
    input_matrices = (0, per_direction) if is_bidirectional else (0,)
    state = next(filter(needs_grad, [input, *matrices]), None)
    return sum(
        _product(
            needs_grad, steps * matrix.numel(), input if n in input_matrices else state, matrix
        )
        for n, matrix in enumerate(matrices)
    )


FORMULAS: dict[str, Callable[..., float]] = {
    "linear": _linear,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _addmm),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    "einsum": _einsum,
    "scaled_dot_product_attention": _attention,
    "multi_head_attention_forward": _multi_head,
}
