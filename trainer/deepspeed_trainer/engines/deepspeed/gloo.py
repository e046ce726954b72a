"""Faster ZeRO collectives for CPU ranks, with the signatures that DeepSpeed calls.

Gloo's take about twice as long: its all-gather goes through a full copy, and its reduce-scatter is
an all-reduce of a copy.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class _WorkGroup:
    works: list[Any]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def all_gather(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool
) -> _WorkGroup:
    """All-gather by broadcasting each rank's part directly into the output."""
    parts = output_tensor.detach().view(dist.get_world_size(group), -1)
    parts[dist.get_rank(group)].copy_(input_tensor.detach().flatten())
    works = _WorkGroup(
        [dist.broadcast(p, group=group, async_op=True, group_src=n) for n, p in enumerate(parts)]
    )
    if not async_op:
        works.wait()
    return works


def reduce_scatter(
    output: torch.Tensor, input_tensor: torch.Tensor, op: Any, group: Any, async_op: bool
) -> _WorkGroup:
    """Reduce-scatter by sending each rank only the parts that it sums. It always blocks."""
    assert op == dist.ReduceOp.SUM
    parts = torch.empty_like(input_tensor).view(dist.get_world_size(group), -1)
    dist.all_to_all_single(parts, input_tensor.view_as(parts), group=group)
    torch.sum(parts, 0, out=output.view(-1))
    return _WorkGroup([])


def reduce(tensor: torch.Tensor, dst: int, op: Any, group: Any, async_op: bool) -> _WorkGroup:
    """Reduce up a binomial tree. It always blocks, and overwrites the other ranks' tensors."""
    assert op.name == "SUM"
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    ranks = [dst, *(rank for rank in ranks if rank != dst)]
    position = ranks.index(dist.get_rank())
    distance = 1
    while position % (2 * distance) == 0 and position + distance < len(ranks):
        part = torch.empty_like(tensor)
        dist.recv(part, ranks[position + distance], group)
        tensor.detach().add_(part)
        distance *= 2
    if position:
        dist.send(tensor, ranks[position & (position - 1)], group)
    return _WorkGroup([])
