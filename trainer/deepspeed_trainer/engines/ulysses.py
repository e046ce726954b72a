"""Sequence parallelism by DeepSpeed's Ulysses.

ZeRO takes the ranks of a group for data ranks, so it shards over all of them and averages their
gradients. Each rank computes the whole loss, so a group's gradients sum to those of as many copies
of it as the group has ranks. The loss thus needs no other scale than under tensor parallelism.
"""

from typing import Any

import torch

from deepspeed_trainer.contracts import Attention
from deepspeed_trainer.engines.devices import PATIENCE


class Ulysses:
    def __init__(self, size: int) -> None:
        """Neighbouring ranks make a group, since they are likeliest to share a machine."""
        self._group, _ = torch.distributed.new_subgroups(size, timeout=PATIENCE)

    def across(self, attention: Attention) -> Attention:
        from deepspeed.sequence.layer import DistributedAttention

        exchanging = DistributedAttention(attention, self._group, scatter_idx=2, gather_idx=1)
        return lambda query, key, value: exchanging(query, key, value, batch_dim_idx=0)

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        total: torch.Tensor = _Sum.apply(part, self._group)  # type: ignore[no-untyped-call]
        return total


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: torch.Tensor, group: Any) -> torch.Tensor:
        context.ranks, total = group.size(), part.clone()
        torch.distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * context.ranks, None  # every rank has the same one
