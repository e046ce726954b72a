"""Cross-entropy over a large vocabulary."""

from typing import Any

import torch

NO_TARGET = -100

_LOGITS_AT_ONCE = 1 << 24


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """In fp32, but only for a few rows at a time. For each 16-bit logit PyTorch's own has 12 bytes
    or more at once, and this has 4: the logit and its gradient."""
    loss: torch.Tensor = _ByRows.apply(logits.flatten(0, -2), targets.flatten())  # type: ignore[no-untyped-call]
    return loss


class _ByRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(logits, targets)
        sums = [
            torch.nn.functional.cross_entropy(
                logits[rows].float(), targets[rows], ignore_index=NO_TARGET, reduction="sum"
            )
            for rows in _stretches(logits)
        ]
        return torch.stack(sums).sum()

    @staticmethod
    def backward(ctx: Any, outer: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, targets = ctx.saved_tensors
        gradient, weights = torch.empty_like(logits), outer * (targets != NO_TARGET)[:, None]
        for rows in _stretches(logits):
            chances = logits[rows].softmax(dim=1, dtype=torch.float32)
            places = targets[rows, None].clamp(min=0)
            chances.scatter_(1, places, chances.gather(1, places) - 1)
            torch.mul(chances, weights[rows], out=gradient[rows])
        return gradient, None


def _stretches(logits: torch.Tensor) -> list[slice]:
    """At least one, which may be empty."""
    size = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    return [slice(start, start + size) for start in range(0, len(logits) or 1, size)]
