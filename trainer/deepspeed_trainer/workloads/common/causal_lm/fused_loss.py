"""A linear head and its cross-entropy as one operation, whose logits exist a chunk at a time.

Except in fp16, the gradients are computed in the forward pass, while a chunk's logits are at hand,
so nothing is recomputed. PyTorch's `linear_cross_entropy` has no soft cap, and older versions lack
it.

Losses per token are weighted only later. That scales each row of the input's gradient, but a
trained head's gradient is a sum over the rows, so then the backward pass computes the logits again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from deepspeed_trainer.config.zero import MANY_MICRO_BATCHES
from deepspeed_trainer.workloads.common.losses import NO_TARGET

# Each chunk reads the whole head, so it must have enough tokens to be bound by arithmetic.
_LOGITS_PER_GPU_CHUNK = 1 << 27
_TOKENS_PER_CPU_CHUNK = 256
_MAX_TOKENS_PER_CHUNK = 4096
# cuBLAS's fast kernels need the contiguous dimension of each matrix to be a multiple of this.
# Logits are laid out as (vocabulary, tokens), so that the vocabulary can have any size.
_ALIGNMENT = 8


def chunk_tokens(vocabulary: int, on_gpu: bool) -> int:
    """Return the number of tokens whose logits exist at once."""
    if not on_gpu:
        return _TOKENS_PER_CPU_CHUNK
    tokens = min(_LOGITS_PER_GPU_CHUNK // vocabulary, _MAX_TOKENS_PER_CHUNK)
    return max(tokens // _ALIGNMENT, 1) * _ALIGNMENT


class ChunkLoss(Protocol):
    """A loss on the logits of a chunk of tokens, as `CrossEntropy` is."""

    def forward(
        self, logits: torch.Tensor, targets: torch.Tensor, d_loss: torch.Tensor | float | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]: ...


class CrossEntropy(nn.Module):
    """The loss of `cap * tanh(scale * logits / cap)`, or with no cap, of `scale * logits`."""

    is_compiled = True  # by `train.compile`, although it is not a block

    def __init__(self, scale: float = 1, cap: float | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.cap = cap

    def forward(
        self, logits: torch.Tensor, targets: torch.Tensor, d_loss: torch.Tensor | float | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return each token's loss, and with `d_loss`, the gradient of `d_loss` times those.

        `logits` is (vocabulary, tokens), and is overwritten.
        """
        values, slope = logits.float(), None
        if self.cap:
            values.mul_(self.scale / self.cap).tanh_()
            slope = values.square().neg_().add_(1) if d_loss is not None else None
            values.mul_(self.cap)
        elif self.scale != 1:
            values.mul_(self.scale)
        has_target, rows = targets != NO_TARGET, targets.clamp(min=0)[None]
        values.sub_(values.amax(dim=0))
        of_targets = values.gather(0, rows)
        totals = values.exp_().sum(dim=0, keepdim=True)
        loss = ((totals.log() - of_targets) * has_target)[0]
        if d_loss is None:
            return loss, None
        values.scatter_(0, rows, of_targets.exp() - totals)
        if slope is not None:
            values.mul_(slope)
        return loss, torch.mul(values, has_target * (d_loss * self.scale) / totals, out=logits)


def linear_cross_entropy(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    *,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    cross_entropy: ChunkLoss,
    per_token: bool = False,
    update: torch.Tensor | None = None,
    updated_tokens: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return a linear head's loss on `hidden`, which is (tokens, width): summed, or per token.

    `update` has a row for each of `updated_tokens`, which is added to that row of `weight`.
    """
    dtype = nn.functional.linear(hidden[:0], hidden[:0]).dtype  # as autocast would choose
    count = len(hidden)
    if hidden.is_cuda and (padding := -len(hidden) % _ALIGNMENT):
        hidden = nn.functional.pad(hidden, (0, 0, 0, padding))
        targets = nn.functional.pad(targets, (0, padding), value=NO_TARGET)
    inputs = [t if t is None else t.to(dtype) for t in (hidden, weight, bias, update)]
    if not torch.is_grad_enabled():
        inputs = [t if t is None else t.detach() for t in inputs]
    run = functools.partial(
        _loss_and_gradients,
        targets=targets,
        updated_tokens=updated_tokens,
        cross_entropy=cross_entropy,
        per_token=per_token,
    )
    loss: torch.Tensor = _LinearCrossEntropy.apply(run, per_token, *inputs)  # type: ignore[no-untyped-call]
    return loss[:count] if per_token else loss


class _Inputs(NamedTuple):
    """The tensors that may need a gradient, or else their gradients."""

    hidden: Any
    weight: Any
    bias: Any
    update: Any


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], per_token: bool, *tensors: Any) -> Any:
        inputs, needed = _Inputs(*tensors), ctx.needs_input_grad[2:]
        ctx.run, ctx.dtype = run, inputs.hidden.dtype
        # fp16's gradients would underflow without the loss scale.
        ctx.recomputes = ctx.dtype == torch.float16 or (per_token and any(needed[1:]))
        if ctx.recomputes:
            ctx.save_for_backward(*inputs)
            return run(inputs, needed=[False] * len(inputs))[0]
        loss, ctx.gradients = run(inputs, needed=needed)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.recomputes:
            inputs = _Inputs(*ctx.saved_tensors)
            _, gradients = ctx.run(inputs, needed=ctx.needs_input_grad[2:], d_loss=d_loss)
        else:
            # With a dimension, the factor is not first rounded to 16 bits.
            gradients = [g if g is None else g.mul_(d_loss[..., None]) for g in ctx.gradients]
            del ctx.gradients  # so that autograd can keep them without a copy
        return None, None, *(g if g is None else g.to(ctx.dtype) for g in gradients)


def _loss_and_gradients(
    inputs: _Inputs,
    *,
    targets: torch.Tensor,
    updated_tokens: Any,
    cross_entropy: ChunkLoss,
    per_token: bool,
    needed: Sequence[bool],
    d_loss: torch.Tensor | float = 1.0,
) -> tuple[torch.Tensor, _Inputs]:
    hidden, weight, bias, update = inputs
    size = chunk_tokens(len(weight), on_gpu=hidden.device.type != "cpu")
    chunks = [slice(start, start + size) for start in range(0, len(hidden), size)]
    sum_dtype = torch.float32 if len(chunks) > MANY_MICRO_BATCHES else hidden.dtype
    gradients = _Inputs._make(
        hidden.new_zeros(tensor.shape, dtype=sum_dtype) if is_needed else None
        for tensor, is_needed in zip(inputs, needed, strict=True)
    )
    loss = hidden.new_zeros((len(hidden),) if per_token else (), dtype=torch.float32)
    buffer = hidden.new_empty(len(weight) * min(size, len(hidden)))
    for chunk in chunks:
        rows = hidden[chunk]
        logits = buffer[: len(weight) * len(rows)].view(len(weight), len(rows))
        torch.mm(weight, rows.T, out=logits)
        if bias is not None:
            logits += bias[:, None]
        if update is not None:
            logits.index_add_(0, updated_tokens, update @ rows.T)
        factor = d_loss[chunk] if per_token and isinstance(d_loss, torch.Tensor) else d_loss
        # Not through `__call__`: ZeRO-3 needs every rank to call the same modules as often.
        part, d_logits = cross_entropy.forward(
            logits, targets[chunk], factor if any(needed) else None
        )
        if per_token:
            loss[chunk] = part
        else:
            loss += part.sum()
        if d_logits is not None:
            d_rows = None if gradients.hidden is None else gradients.hidden[chunk]
            _add_product(d_rows, d_logits.T, weight)
            _add_product(gradients.weight, d_logits, rows)
            if gradients.bias is not None:
                gradients.bias.add_(d_logits.sum(dim=1, dtype=torch.float32))
            if update is not None:
                d_updated = d_logits.index_select(0, updated_tokens)
                _add_product(d_rows, d_updated.T, update)
                _add_product(gradients.update, d_updated, rows)
    return loss, gradients


def _add_product(total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor) -> None:
    if total is not None and total.dtype == left.dtype:
        torch.addmm(total, left, right, out=total)
    elif total is not None:
        total += left @ right
