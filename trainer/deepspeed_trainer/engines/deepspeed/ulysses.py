"""Sequence parallelism with DeepSpeed Ulysses.

ZeRO treats the ranks of a group as data-parallel, so it shards over all of them and averages their
gradients. Each rank computes the entire loss, so a group's gradients sum to the true gradient times
the group's size. The loss therefore needs the same scale as under tensor parallelism.
"""

from typing import Any

import torch

from deepspeed_trainer.contracts import Attention
from deepspeed_trainer.engines.devices import COLLECTIVE_TIMEOUT


class Ulysses:
    """A `SequenceGroup` of adjacent ranks, which are the most likely to share a machine."""

    def __init__(self, size: int) -> None:
        self._group, _ = torch.distributed.new_subgroups(size, timeout=COLLECTIVE_TIMEOUT)

    def across(self, attention: Attention) -> Attention:
        from deepspeed.sequence.layer import DistributedAttention

        distributed = DistributedAttention(attention, self._group, scatter_idx=2, gather_idx=1)
        return lambda query, key, value: distributed(query, key, value, batch_dim_idx=0)

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = _AllReduce.apply(part, self._group)  # type: ignore[no-untyped-call]
        return total


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.ranks = group.size()
        total = part.clone()
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * ctx.ranks, None  # every rank has the same gradient
