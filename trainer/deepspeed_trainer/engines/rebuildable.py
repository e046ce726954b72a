"""An engine that can go back to its initial weights."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.engines.base import Engine, ShardCallback, Sums, TensorShard, Update


class RebuildableEngine(Engine):
    """Holds the only reference to an engine, so that it can free that one and build another.

    A copy of the initial weights would cost every run time and memory, and few ever need it.
    """

    def __init__(self, build: Callable[[], Engine]) -> None:
        self._build = build
        self._engine = build()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_engine"], name)

    def rebuild(self) -> None:
        self.close()
        del self._engine
        gc.collect()
        torch.cuda.empty_cache()  # an engine may budget by the memory that is free
        self._engine = self._build()

    def train_step(self, *args: Any, **kwargs: Any) -> Update:
        return self._engine.train_step(*args, **kwargs)

    def evaluate(
        self, micro_batches: Iterable[Batch], measure: Sums | None = None
    ) -> dict[str, float]:
        return self._engine.evaluate(micro_batches, measure)

    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        return self._engine.shards(updates)

    def load(self, fill: ShardCallback, updates: int) -> None:
        self._engine.load(fill, updates)

    def profile(self) -> AbstractContextManager[dict[str, Any]]:  # type: ignore[override]
        return self._engine.profile()

    def close(self) -> None:
        self._engine.close()
