"""Causal attention that stays within each sample of a packed row, and needs no mask for that."""

import functools
import inspect
import itertools
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention

from deepspeed_trainer.contracts import SequenceGroup
from dsjob_runtime.rank import records

_FUSED, _EAGER = "dsjob_fused", "dsjob_eager"
_MAX_FLASH_HEAD = 256


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where the samples of a micro-batch are. The model passes it on to its attention layers."""

    lengths: Sequence[int] = ()  # of the samples in a packed row. Otherwise each row is a sample.
    bounds: torch.Tensor | None = None  # their offsets, if `varlen_attn` can be used
    longest: int = 0
    group: SequenceGroup | None = None  # whose ranks each have a slice of every row
    group_size: int = 1
    # If the model gets only a row's distinct tokens: their indices, and each token's among them.
    shared: tuple[torch.Tensor, torch.Tensor] | None = None


def enable(model: Any) -> None:
    """Make the model use this attention, with the kernels that it would use by default.

    transformers builds no mask for a custom attention. It then doesn't inspect the positions
    either, which would make the host wait for the GPU.
    """
    transformers.AttentionInterface.register(_FUSED, _attend_fused)
    transformers.AttentionInterface.register(_EAGER, _attend_eager)
    config = model.config.get_text_config()
    config._attn_implementation = _FUSED if is_fused(model) else _EAGER


def is_fused(model: Any) -> bool:
    """Return whether the model's attention is plain enough for fused kernels."""
    return model.config.get_text_config()._attn_implementation in ("sdpa", _FUSED)


@functools.cache
def has_varlen(device: torch.device) -> bool:
    """Return whether variable-length flash attention works here. Warn if it fails its check."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        with torch.enable_grad():
            _check_varlen(device)
    except Exception as error:  # whatever a kernel may raise
        problem = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        message = (
            f"Variable-length flash attention failed its check ({problem}), so packed samples are "
            "attended one at a time, which is slower."
        )
        records.send(records.Notice("SlowAttention", message, warning=True))
        return False
    return True


def _attend_fused(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    layout: Layout = Layout(),
    scaling: float | None = None,
    dropout: float = 0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """transformers passes (batch, heads, tokens, head size), and wants tokens before heads back."""
    options: dict[str, Any] = {"scale": scaling, "window": sliding_window}
    size = query.shape[-1]
    suits_flash = size == value.shape[-1] <= _MAX_FLASH_HEAD and size % 8 == 0 and not dropout
    attend: Any
    if layout.bounds is not None and value.dtype.itemsize == 2 and suits_flash:
        attend = functools.partial(_varlen, layout=layout, **options)
    else:
        plain = functools.partial(_sdpa, dropout=dropout, **options)
        attend = functools.partial(_each_sample, plain, layout) if layout.lengths else plain
    # Under autocast, the rotary embedding leaves the query and the key in fp32.
    query, key, value = (t.transpose(1, 2).to(value.dtype) for t in (query, key, value))
    if layout.group:
        attend = layout.group.across(attend)
        if key.shape[2] % layout.group_size:  # each rank needs the keys of its own query heads
            key, value = _repeat_heads(query, key, value)
    return _on_full_row(attend, layout, query, key, value).contiguous(), None


def _attend_eager(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    layout: Layout = Layout(),
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Use the family's own attention, which has a soft cap, sinks or the like."""
    eager = sys.modules[type(module).__module__].eager_attention_forward

    def attend(*inputs: torch.Tensor) -> Any:
        is_seen = _causal_mask(inputs[0], options.get("sliding_window"))
        mask = torch.zeros_like(is_seen, dtype=query.dtype).masked_fill(~is_seen, -torch.inf)
        return eager(module, *(t.transpose(1, 2) for t in inputs), mask[None, None], **options)[0]

    inputs = [t.transpose(1, 2) for t in (query, key, value)]
    by_sample = functools.partial(_each_sample, attend, layout) if layout.lengths else attend
    return _on_full_row(by_sample, layout, *inputs), None


# From here on, tensors are (batch, tokens, heads, head size).


def _on_full_row(attend: Callable[..., Any], layout: Layout, *inputs: torch.Tensor) -> Any:
    """Attend with the tokens that samples share repeated in each of them."""
    if not layout.shared:
        return attend(*inputs)
    distinct, sources = layout.shared
    return attend(*(t.index_select(1, sources) for t in inputs)).index_select(1, distinct)


@torch.compiler.disable  # type: ignore[untyped-decorator] # or each batch would be compiled anew
def _each_sample(attend: Callable[..., Any], layout: Layout, *inputs: torch.Tensor) -> Any:
    samples = zip(*(t.split(list(layout.lengths), dim=1) for t in inputs), strict=True)
    return torch.cat([attend(*sample) for sample in samples], dim=1)


def _sdpa(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    scale: float | None,
    window: int | None,
    dropout: float = 0,
) -> torch.Tensor:
    mask = _causal_mask(query, window) if window and window < query.shape[1] else None
    # On a GPU, only flash attention takes grouped heads. The others would store all scores.
    size, is_16_bit = query.shape[-1], query.dtype.itemsize == 2
    is_flash = mask is None and is_16_bit and size == value.shape[-1] <= _MAX_FLASH_HEAD
    if query.is_cuda and not is_flash:
        key, value = _repeat_heads(query, key, value)
    return scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=key.shape[2] != query.shape[2],
    ).transpose(1, 2)


def _varlen(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    layout: Layout,
    scale: float | None,
    window: int | None,
) -> Any:
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if _VARLEN_HAS_GQA:
        options["enable_gqa"] = True
    else:
        key, value = _repeat_heads(query, key, value)
    rows = (t.squeeze(0) for t in (query, key, value))
    bounds, longest = layout.bounds, layout.longest
    return varlen.varlen_attn(*rows, bounds, bounds, longest, longest, **options).unsqueeze(0)  # type: ignore


_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters


def _repeat_heads(query: torch.Tensor, *grouped: torch.Tensor) -> list[torch.Tensor]:
    repeats = query.shape[2] // grouped[0].shape[2]
    return [t.repeat_interleave(repeats, dim=2) if repeats > 1 else t for t in grouped]


def _causal_mask(query: torch.Tensor, window: int | None) -> torch.Tensor:
    length = query.shape[1]
    mask = torch.ones(length, length, dtype=torch.bool, device=query.device).tril()
    return mask.triu(1 - window) if window else mask


def _check_varlen(device: torch.device) -> None:
    """Compare its results and gradients with those of fp32 attention on each sample."""
    lengths, rng = [37, 1, 90], torch.Generator().manual_seed(0)
    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device)
    layout = Layout(lengths=lengths, bounds=bounds, longest=max(lengths))
    *inputs, d_output = (
        torch.randn(1, sum(lengths), heads, 64, generator=rng).to(device, torch.bfloat16)
        for heads in (4, 2, 2, 4)
    )
    inputs = [t.requires_grad_() for t in inputs]
    for window in (None, 5):
        plain = functools.partial(_sdpa, scale=0.1, window=window)
        outputs = (
            _varlen(*inputs, layout=layout, scale=0.1, window=window).float(),
            _each_sample(plain, layout, *(t.float() for t in inputs)),
        )
        actual, expected = ([o, *torch.autograd.grad(o, inputs, d_output.float())] for o in outputs)
        torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.05)
