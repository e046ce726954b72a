"""Lets a causal language model compute its loss in its head, with no complete logits."""

import types
from typing import Any
from unittest import mock

import torch
from torch import nn

from deepspeed_trainer.workloads.common.causal_lm.fused_loss import (
    ChunkLoss,
    CrossEntropy,
    linear_cross_entropy,
)
from deepspeed_trainer.workloads.common.losses import summed_cross_entropy

_SMALL_LOGIT, _HUGE_LOGIT = 2.0**-12, 2.0**20  # a soft cap leaves one alone, and clips the other


def find_cross_entropy(meta_model: Any) -> CrossEntropy | None:
    """Return the model's loss as a function of its head's output, or None if it can't be fused.

    Each family has its own names for a scale and a soft cap, and some do more. So this runs the
    model's own forward pass, with known values in place of the decoder's and the head's outputs.
    """
    head = meta_model.get_output_embeddings()
    if not (isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward):
        return None
    logits = torch.linspace(-100, 100, head.out_features, device="cpu").repeat(1, 2, 1)
    logits[0, 0, 0], logits[0, 1, 0] = _SMALL_LOGIT, _HUGE_LOGIT
    try:
        final = _final_logits(meta_model, logits.clone())
    except Exception:  # it needs real weights besides the head's, or more from the decoder
        return None
    if final is None or final.shape != logits.shape:
        return None
    scale, largest = final[0, 0, 0].item() / _SMALL_LOGIT, final[0, 1, 0].item()
    cap = largest if 0 < largest < scale * _HUGE_LOGIT / 2 else None
    expected = cap * torch.tanh(scale * logits / cap) if cap else scale * logits
    return CrossEntropy(scale, cap) if torch.allclose(final, expected, atol=1e-5) else None


def fuse(model: Any, cross_entropy: CrossEntropy | None) -> None:
    """Make the model return its summed loss when it is called with `targets`.

    `chosen` then indexes the tokens that have a target, if not all do. With `per_token`, it returns
    the loss of each entry of `targets` instead. Other calls are unchanged.
    """
    if cross_entropy:
        head = model.get_output_embeddings()
        head.cross_entropy = CrossEntropy(cross_entropy.scale, cross_entropy.cap)
        head.forward = types.MethodType(_head_forward, head)
    model.forward = types.MethodType(_model_forward, model)


def summed_loss(
    head: nn.Module,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    chosen: torch.Tensor | None,
    per_token: bool = False,
) -> torch.Tensor:
    """Return the loss of a head on a decoder's output."""
    rows = hidden.flatten(0, -2)
    if chosen is not None:
        rows = rows.index_select(0, chosen)
    if not _is_fused(head):
        return _loss_of_logits(head(rows), targets, per_token)
    loss: torch.Tensor = head(rows, targets=targets.flatten(), per_token=per_token)
    return loss


def hidden_states(model: Any, **inputs: Any) -> torch.Tensor:
    """Return what the model's decoder gives to its head."""
    hidden: torch.Tensor = decoder_of(model)(**inputs)[0]
    return hidden


def _loss_of_logits(logits: torch.Tensor, targets: torch.Tensor, per_token: bool) -> torch.Tensor:
    if not per_token:
        return summed_cross_entropy(logits, targets)
    rows = logits.flatten(0, -2).float()
    return nn.functional.cross_entropy(rows, targets.flatten(), reduction="none")


def _is_fused(head: nn.Module) -> bool:
    """Tensor parallelism may replace the head after `fuse`."""
    return hasattr(head, "cross_entropy")


def decoder_of(model: Any) -> Any:
    """Return the decoder. Llama 4's `base_model` and `get_decoder` are the causal model itself."""
    return model.model if model.base_model is model else model.base_model


def _model_forward(
    model: Any,
    *args: Any,
    targets: torch.Tensor | None = None,
    chosen: torch.Tensor | None = None,
    per_token: bool = False,
    **kwargs: Any,
) -> Any:
    if targets is None:
        return type(model).forward(model, *args, **kwargs)
    if _is_fused(head := model.get_output_embeddings()):
        return summed_loss(head, decoder_of(model)(*args, **kwargs)[0], targets, chosen, per_token)
    if chosen is not None:
        kwargs["logits_to_keep"] = chosen
    return _loss_of_logits(type(model).forward(model, *args, **kwargs).logits, targets, per_token)


def _head_forward(
    head: Any,
    hidden: torch.Tensor,
    targets: torch.Tensor | None = None,
    per_token: bool = False,
    loss: ChunkLoss | None = None,
) -> Any:
    """The loss is computed inside the head, because only there has ZeRO-3 gathered its weight."""
    if targets is None:
        return nn.Linear.forward(head, hidden)
    rows = getattr(head, "token_rows", None)
    return linear_cross_entropy(
        hidden,
        targets,
        weight=head.weight,
        bias=head.bias,
        cross_entropy=loss or head.cross_entropy,
        per_token=per_token,
        update=rows() if rows else None,
        updated_tokens=rows.tokens if rows else None,
    )


class _DecoderOutput(tuple[torch.Tensor]):
    def __getattr__(self, name: str) -> torch.Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def _final_logits(model: Any, logits: torch.Tensor) -> torch.Tensor | None:
    """Return what the model makes of these outputs of its head.

    Return None if it also changes the decoder's inputs or outputs.
    """
    head = model.get_output_embeddings()
    tokens = torch.zeros(logits.shape[:2], dtype=torch.long, device="cpu")
    hidden = torch.linspace(1, 2, 2 * head.in_features, device="cpu").view(1, 2, -1)
    output = _DecoderOutput([hidden])
    decoder = decoder_of(model)
    with (
        mock.patch.object(decoder, "forward", return_value=output) as decode,
        mock.patch.object(getattr(decoder, "decoder", decoder), "forward", decode),  # as in OPT
        mock.patch.object(head, "forward", return_value=logits) as project,
    ):
        final: torch.Tensor = model(input_ids=tokens, use_cache=False).logits
    given = [*decode.call_args.args, *decode.call_args.kwargs.values()]
    is_direct = all(value is tokens for value in given if torch.is_tensor(value))
    return final if is_direct and torch.equal(project.call_args.args[0], hidden) else None
