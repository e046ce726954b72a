"""ZeRO's collectives for CPU ranks, with the arguments that DeepSpeed gives them.

gloo's own take about twice as long: its gather goes through a copy of the whole, and its
reduce-scatter is an all-reduce of a copy.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class _Works:
    works: list[Any]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def all_gather(
    output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, async_op: bool
) -> _Works:
    """Each rank broadcasts its part, straight into its place."""
    parts = output_tensor.detach().view(dist.get_world_size(group), -1)
    parts[dist.get_rank(group)].copy_(input_tensor.detach().flatten())
    sent = _Works(
        [dist.broadcast(p, group=group, async_op=True, group_src=n) for n, p in enumerate(parts)]
    )
    if not async_op:
        sent.wait()
    return sent


def reduce_scatter(
    output: torch.Tensor, whole: torch.Tensor, op: Any, group: Any, async_op: bool
) -> _Works:
    """Each rank is sent only the parts that it sums. This has ended when it returns."""
    assert op == dist.ReduceOp.SUM
    parts = torch.empty_like(whole).view(dist.get_world_size(group), -1)
    dist.all_to_all_single(parts, whole.view_as(parts), group=group)
    torch.sum(parts, 0, out=output.view(-1))
    return _Works([])


def reduce(tensor: torch.Tensor, dst: int, op: Any, group: Any, async_op: bool) -> _Works:
    """Up a binomial tree. This has ended when it returns, and other ranks' tensors are spent."""
    assert op.name == "SUM"
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    ranks = [dst, *(rank for rank in ranks if rank != dst)]
    place, reach = ranks.index(dist.get_rank()), 1
    while place % (2 * reach) == 0 and place + reach < len(ranks):
        dist.recv(part := torch.empty_like(tensor), ranks[place + reach], group)
        tensor.detach().add_(part)
        reach *= 2
    if place:
        dist.send(tensor, ranks[place & (place - 1)], group)
    return _Works([])
