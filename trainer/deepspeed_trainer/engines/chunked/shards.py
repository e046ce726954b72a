"""A rank's shards of the chunks, as tensors of their types."""

import contextlib
from collections.abc import Iterator

import torch

from deepspeed_trainer.contracts import TensorShard
from deepspeed_trainer.engines.chunked.kinds import Kinds
from deepspeed_trainer.engines.chunked.layout import Part
from deepspeed_trainer.engines.chunked.store import Store
from deepspeed_trainer.engines.chunked.trace import Key


class Shards:
    def __init__(self, kinds: Kinds, store: Store, rank: int) -> None:
        self.kinds, self.layout, self.store = kinds, kinds.layout, store
        self.parts: list[list[Part]] = [
            list(self.layout.parts(chunk, rank)) for chunk in range(len(self.layout.chunks))
        ]

    @contextlib.contextmanager
    def hold(
        self, *keys: Key, tier: int = 0, changing: bool = False, copy: bool = False
    ) -> Iterator[list[torch.Tensor]]:
        with self.store.hold(*keys, tier=tier, changing=changing, copy=copy) as buffers:
            yield [b.view(self.kinds.types[k.kind]) for k, b in zip(keys, buffers, strict=True)]

    def pieces(self, key: Key, changing: bool = False) -> Iterator[TensorShard]:
        with self.hold(key, tier=self.store.nearest_tier(key), changing=changing) as (shard,):
            for slot, start, span in self.parts[key.chunk]:
                yield TensorShard(slot.name, key.kind, shard[span], tuple(slot.shape), start=start)
