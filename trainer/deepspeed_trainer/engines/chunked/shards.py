"""Typed access to a rank's shards of the chunks."""

import contextlib
from collections.abc import Iterator

import torch

from deepspeed_trainer.engines.base import TensorShard
from deepspeed_trainer.engines.chunked.kinds import Kinds
from deepspeed_trainer.engines.chunked.layout import Part
from deepspeed_trainer.engines.chunked.store import Store
from deepspeed_trainer.engines.chunked.trace import Key


class Shards:
    """Views the store's byte buffers as tensors of each kind's dtype."""

    def __init__(self, kinds: Kinds, store: Store, rank: int) -> None:
        self.kinds = kinds
        self.layout = kinds.layout
        self.store = store
        self.parts: list[list[Part]] = [
            list(self.layout.parts(chunk, rank)) for chunk in range(len(self.layout.chunks))
        ]

    @contextlib.contextmanager
    def hold(
        self, *keys: Key, tier: int = 0, write: bool = False, recomputable: bool = False
    ) -> Iterator[list[torch.Tensor]]:
        """Like `Store.hold`, but yield typed tensors."""
        with self.store.hold(*keys, tier=tier, write=write, recomputable=recomputable) as buffers:
            yield [b.view(self.kinds.types[k.kind]) for k, b in zip(keys, buffers, strict=True)]

    def tensor_shards(self, key: Key, write: bool = False) -> Iterator[TensorShard]:
        """Yield the part of each parameter that lies in this rank's shard of a chunk."""
        with self.hold(key, tier=self.store.nearest_tier(key), write=write) as (shard,):
            for slot, start, span in self.parts[key.chunk]:
                yield TensorShard(slot.name, key.kind, shard[span], tuple(slot.shape), start=start)
