"""What PyTorch's matrix products cost, forward and backward, by the names of their functions.

Each formula gets `learns`, which says whether a tensor needs a gradient, the call's result, and
then the call's own arguments.
"""

import math
import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

Learns = Callable[[Any], bool]

# Products that we have no formula for, and kernels that we can't see into.
_UNKNOWN = re.compile(
    r"mm_?(\.|$)|matmul|tensordot|multi_dot|^(bi)?linear|attention|attn|_cell$|conv(?!ert)"
)
_OTHERS_KERNELS = re.compile(r"torch\._ops\.(?!aten|c10d|_c10d|profiler)")


def hides_products(function: Any, name: str) -> bool:
    is_foreign = _OTHERS_KERNELS.match(getattr(function, "__module__", None) or "")
    return name not in FORMULAS and bool(is_foreign or _UNKNOWN.search(name))


def _product(learns: Learns, terms: float, *operands: Any) -> float:
    """A multiplication and an addition for each term, and the same again for each gradient."""
    return 2.0 * terms * (1 + sum(map(learns, operands)))


def _linear(learns: Learns, out: Tensor, input: Tensor, weight: Tensor, bias: Any = None) -> float:
    return _product(learns, out.numel() * input.shape[-1], input, weight)


def _matmul(learns: Learns, out: Tensor, left: Tensor, right: Tensor) -> float:
    return _product(learns, out.numel() * left.shape[-1], left, right)


def _addmm(learns: Learns, out: Tensor, _: Any, left: Tensor, right: Tensor, **__: Any) -> float:
    return _matmul(learns, out, left, right)


def _convolution(
    learns: Learns, out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any
) -> float:
    return _product(learns, out.numel() * math.prod(weight.shape[1:]), input, weight)


def _transposed(
    learns: Learns, out: Tensor, input: Tensor, weight: Tensor, *_: Any, **__: Any
) -> float:
    return _convolution(learns, input, input, weight)


def _einsum(learns: Learns, out: Tensor, equation: str, *operands: Any) -> float:
    operands = tuple(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if len(operands) == 1:
        return 0
    left, right = operands
    inputs, _, output = equation.replace(" ", "").partition("->")
    ours, theirs = inputs.split(",")
    head, _, tail = ours.partition("...")
    sizes = dict(zip(head, left.shape, strict=False))
    sizes |= zip(reversed(tail), reversed(left.shape), strict=False)
    summed = [size for letter, size in sizes.items() if letter in theirs and letter not in output]
    return _product(learns, out.numel() * math.prod(summed), left, right) if summed else 0


def _attention(
    learns: Learns, out: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> float:
    pairs = math.prod(out.shape[:-1]) * key.shape[-2]
    scores = query if learns(query) else key
    return _product(learns, pairs * query.shape[-1], query, key) + _product(
        learns, pairs * value.shape[-1], scores, value
    )


def _multi_head(
    learns: Learns, out: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any
) -> float:
    """torch.nn.MultiheadAttention, whose inputs are sequence first by now."""
    width, packed, projection = query.shape[-1], rest[2], rest[8]
    inputs = query, key, value
    weights = [named[f"{x}_proj_weight"] if packed is None else packed for x in "qkv"]
    projected = list(zip(inputs, weights, strict=True))
    mixed = next(filter(learns, [*inputs, *weights]), None)
    return (
        sum(_product(learns, x.numel() * width, x, weight) for x, weight in projected)
        + 2 * _product(learns, query.numel() * len(key), mixed, mixed)
        + _product(learns, query.numel() * width, mixed, projection)
    )


def _recurrent(learns: Learns, out: Any, input: Tensor, *rest: Any) -> float:
    """Each matrix meets each step of each sequence."""
    is_packed = not isinstance(rest[2], bool)  # then the sizes of its batches come first
    _, weights, _, layers, _, _, is_bidirectional, *_ = rest[is_packed:]
    matrices = [weight for weight in weights if weight.ndim == 2]
    steps = math.prod(input.shape[:-1])
    per_direction = len(matrices) // (layers * (1 + is_bidirectional))
    on_the_input = (0, per_direction) if is_bidirectional else (0,)
    state = next(filter(learns, [input, *matrices]), None)
    return sum(
        _product(learns, steps * matrix.numel(), input if n in on_the_input else state, matrix)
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
