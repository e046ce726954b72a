"""Samples of mixed length, end to end in one row. No matrix product then sees any padding.

Only attention has the samples apart, each in a row of its own that is padded on the right. So it
needs no mask, and can use the fused causal kernel of any device.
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


def places(lengths: Sequence[int]) -> dict[str, NDArray[np.int64]]:
    """Each token's position, the token in each cell of the padded rows, and each token's cell."""
    real = np.arange(max(lengths)) < np.array(lengths)[:, None]
    rows = np.zeros(real.shape, np.int64)
    rows[real] = np.arange(sum(lengths))
    return {"positions": real.nonzero()[1][None], "rows": rows, "cells": np.flatnonzero(real)}


def arguments(tensors: Tensors) -> Tensors:
    """For a model or a block. There are none if the batch is not packed."""
    if "rows" not in tensors:
        return {}
    return {
        "position_ids": tensors["positions"],
        "rows": tensors["rows"],
        "cells": tensors["cells"],
    }


def enable(model: Any) -> None:
    """transformers makes no mask for an attention that it doesn't know. That also spares it a look
    at the positions, for which the host would wait for the GPU."""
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

    def apart(by_head: torch.Tensor) -> Any:
        by_token = by_head.squeeze(0).transpose(0, 1)
        return by_token.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)

    attended, _ = sdpa_attention_forward(module, *map(apart, (query, key, value)), None, **options)
    return attended.flatten(0, 1).index_select(0, cells)[None], None
