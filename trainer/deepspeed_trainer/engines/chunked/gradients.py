"""Gradients go into chunks as the backward pass makes them, and are summed over the ranks there."""

import functools
from collections.abc import Iterator, Mapping

import torch

from deepspeed_trainer.contracts import GRADIENT, TensorShard
from deepspeed_trainer.engines.chunked.exchange import Exchange
from deepspeed_trainer.engines.chunked.kinds import MOST_OPEN, UNREDUCED, WORKING
from deepspeed_trainer.engines.chunked.layout import Slot
from deepspeed_trainer.engines.chunked.shards import Shards
from deepspeed_trainer.engines.chunked.trace import Key


class Gradients:
    def __init__(
        self, shards: Shards, exchange: Exchange, trained: Mapping[str, torch.Tensor]
    ) -> None:
        self._shards, self._exchange = shards, exchange
        self._layout, self._store = shards.layout, shards.store
        self._names, self._device = list(trained), shards.store.memories[0].device
        self._open: dict[int, set[str]] = {}  # what each has got, from the stalest
        self._squares: dict[int, torch.Tensor] = {}  # of each shard's norm
        self.reached: set[str] = set()  # the parameters that have a gradient
        exchange.offer(self._reduce)
        for slots in self._layout.chunks[: self._layout.trained]:
            for slot in slots:
                take = functools.partial(self._take, slot)
                trained[slot.name].register_post_accumulate_grad_hook(take)

    def end_pass(self) -> None:
        while self._open:
            self._close(next(iter(self._open)))
        self._exchange.finish()

    def norm(self) -> float:
        """Over all ranks, which also learn what any of them has reached."""
        sums = torch.tensor([0, *(name in self.reached for name in self._names)])
        sums = sums.to(self._device, torch.float64)
        sums[0] = sum(square for _, square in sorted(self._squares.items()))
        torch.distributed.all_reduce(sums)
        square, *counts = sums.tolist()
        self.reached = {name for name, count in zip(self._names, counts, strict=True) if count}
        return float(square**0.5)

    def pieces(self) -> Iterator[TensorShard]:
        for chunk in sorted(self._squares):
            pieces = self._shards.pieces(Key(GRADIENT, chunk))
            yield from (piece for piece in pieces if piece.name in self.reached)

    def clear(self) -> None:
        self._store.discard(*(Key(GRADIENT, chunk) for chunk in self._squares))
        self._squares, self.reached = {}, set()

    @torch.no_grad()
    def _take(self, slot: Slot, parameter: torch.Tensor) -> None:
        chunk, gradient = slot.chunk, parameter.grad
        if gradient is None:
            return
        if chunk not in self._open and len(self._open) == MOST_OPEN:
            self._close(next(iter(self._open)))  # what it still lacks is added later
        key = Key(UNREDUCED if self._layout.ranks > 1 else GRADIENT, chunk)
        with self._shards.hold(key, changing=True) as (sums,):
            slot.within(sums).view(slot.shape).add_(gradient)
        parameter.grad = None
        self.reached.add(slot.name)
        self._open[chunk] = got = self._open.pop(chunk, set()) | {slot.name}
        if len(got) == len(self._layout.chunks[chunk]):
            self._close(chunk)

    def _close(self, chunk: int) -> None:
        if self._layout.ranks > 1:
            self._exchange.ask(self._reduce, chunk)
        else:
            self._settle(chunk)

    def _reduce(self, chunk: int) -> None:
        """A rank that has nothing for this chunk gives zeros."""
        keys = Key(UNREDUCED, chunk), Key(GRADIENT, chunk)
        with self._shards.hold(*keys, changing=True) as (whole, sums):
            torch.distributed.reduce_scatter_single(part := torch.empty_like(sums), whole)
            sums.add_(part)
        self._store.discard(keys[0])
        self._settle(chunk)

    def _settle(self, chunk: int) -> None:
        """The norm is taken now, while the chunk is near."""
        self._open.pop(chunk, None)
        with self._shards.hold(Key(GRADIENT, chunk)) as (sums,):
            parts = [sums[part.span] for part in self._shards.parts[chunk]] or [sums]
            norms = torch._foreach_norm(parts, 2, torch.float32)
            self._squares[chunk] = torch.stack(norms).double().square().sum()
        if self._shards.kinds.reuses:
            self._store.discard(Key(WORKING, chunk))
