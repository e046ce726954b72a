"""Engine types as release 0.1 offered them in `contracts`, for programs that still import them.

The trainer itself uses those of `engines.base`.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from deepspeed_trainer.contracts import Batch
from deepspeed_trainer.engines.base import Rates, ShardCallback, TensorShard
from deepspeed_trainer.engines.chunked.placements import Placement
from dsjob_runtime.rank.records import Chunks


class Update(NamedTuple):
    loss: float
    gradient_norm: float
    phases: dict[str, float]
    own_seconds: float | None = None
    chunks: Chunks | None = None


class Engine(Protocol):
    data_rank: int
    data_ranks: int
    device: torch.device
    precision: str
    parameter_count: int
    trained_count: int
    settings: dict[str, Any]

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        watch: ShardCallback | None = None,
    ) -> Update: ...

    def evaluate(self, micro_batches: Iterable[Batch]) -> dict[str, float]: ...

    def pieces(self) -> Iterator[TensorShard]: ...

    def load(self, fill: ShardCallback, updates: int) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class MovesChunks(Protocol):
    def placements(self) -> AbstractContextManager[list[Placement]]: ...
