"""Memory-efficient cross-entropy over a large vocabulary."""

from typing import Any

import torch

from deepspeed_trainer.data.text.labels import IGNORED

NO_TARGET = IGNORED  # labels become targets unchanged

_LOGITS_PER_CHUNK = 1 << 24


def summed_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the summed cross-entropy, computed in fp32 a few rows at a time.

    PyTorch's version holds 12 bytes or more for each 16-bit logit. This one holds 4: the logit and
    its gradient.
    """
    loss: torch.Tensor = _ChunkedCrossEntropy.apply(logits.flatten(0, -2), targets.flatten())  # type: ignore[no-untyped-call]
    return loss


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(logits, targets)
        sums = [
            torch.nn.functional.cross_entropy(
                logits[rows].float(), targets[rows], ignore_index=NO_TARGET, reduction="sum"
            )
            for rows in _row_chunks(logits)
        ]
        return torch.stack(sums).sum()

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor, None]:
        logits, targets = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        weights = grad_output * (targets != NO_TARGET)[:, None]
        for rows in _row_chunks(logits):
            probabilities = logits[rows].softmax(dim=1, dtype=torch.float32)
            columns = targets[rows, None].clamp(min=0)
            probabilities.scatter_(1, columns, probabilities.gather(1, columns) - 1)
            torch.mul(probabilities, weights[rows], out=gradient[rows])
        return gradient, None


def _row_chunks(logits: torch.Tensor) -> list[slice]:
    """Split the rows into chunks. There is always at least one, which may be empty."""
    size = max(1, _LOGITS_PER_CHUNK // logits.shape[1])
    return [slice(start, start + size) for start in range(0, len(logits) or 1, size)]
