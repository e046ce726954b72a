"""Sequence packing: samples are concatenated in one row, so no matmul sees padding.

Only attention unpacks them, each into a right-padded row. It therefore needs no mask, and can use
any device's fused causal kernel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from deepspeed_trainer.contracts import Tensors

_ATTENTION = "dsjob_packed"


def indices(lengths: Sequence[int]) -> dict[str, NDArray[np.int64]]:
    """Return the index arrays that pack and unpack samples of these lengths.

    `positions` is each token's position in its sample, `rows` is the token in each cell of the
    padded rows, and `cells` is each token's cell.
    """
    is_token = np.arange(max(lengths)) < np.array(lengths)[:, None]
    rows = np.zeros(is_token.shape, np.int64)
    rows[is_token] = np.arange(sum(lengths))
    return {
        "positions": is_token.nonzero()[1][None],
        "rows": rows,
        "cells": np.flatnonzero(is_token),
    }


def model_kwargs(tensors: Tensors) -> Tensors:
    """Return the extra arguments for a model or block. An unpacked batch has none."""
    if "rows" not in tensors:
        return {}
    return {
        "position_ids": tensors["positions"],
        "rows": tensors["rows"],
        "cells": tensors["cells"],
    }


def enable(model: Any) -> None:
    """Make the model use packed attention.

    transformers builds no mask for a custom attention. It then doesn't inspect the positions
    either, which would make the host wait for the GPU.
    """
    transformers.AttentionInterface.register(_ATTENTION, _attend)
    model.config._attn_implementation = _ATTENTION


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    rows: torch.Tensor | None = None,
    cells: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    if rows is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    def unpack(by_head: torch.Tensor) -> Any:
        by_token = by_head.squeeze(0).transpose(0, 1)
        return by_token.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)

    attended, _ = sdpa_attention_forward(
        module, unpack(query), unpack(key), unpack(value), None, **options
    )
    return attended.flatten(0, 1).index_select(0, cells)[None], None
