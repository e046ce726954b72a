"""The interface between the training loop and an engine."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Tensors, Workload
from deepspeed_trainer.env import RankEnv

WEIGHT, GRADIENT = "weight", "gradient"


class Block(NamedTuple):
    """A slice of a tensor along one dimension, as the arguments of `Tensor.narrow`."""

    dim: int
    start: int
    length: int


@dataclass(frozen=True)
class TensorShard:
    """Values that a rank holds, and their position in the unsharded tensor.

    Checkpoints consist of shards, so any layout of ranks can load what another saved.
    """

    name: str  # of a parameter or buffer
    kind: str  # WEIGHT, GRADIENT, or a key of the optimizer state such as `exp_avg`
    values: torch.Tensor  # a view of the engine's memory, valid until the next shard is requested
    shape: tuple[int, ...]  # of the unsharded tensor
    block: Block | None = None  # this rank's slice under tensor parallelism
    start: int = 0  # the offset in the flattened block
    owned: bool = True  # true on exactly one of the ranks that hold these values


ShardCallback = Callable[[TensorShard], None]
Sums = Callable[[Callable[..., Any], Tensors], Tensors]  # as `Workload.summed_measures`
# Takes a weight's name and shape. Returns its initial value, or None to keep it as it was built.
WeightInitializer = Callable[[str, torch.Size], torch.Tensor | None]


class Rates(NamedTuple):
    """The hyperparameters that change from step to step."""

    lr: float
    momentum: float | None = None
    loss_scale: float = 1.0


@dataclass(frozen=True)
class Update:
    """The outcome of a training step."""

    loss: float
    gradient_norm: float  # before clipping. If it is not finite, an fp16 update was skipped.
    phases: dict[str, float]  # seconds in the forward pass, the backward pass and the optimizer
    own_seconds: float | None = None  # of work that did not wait for other ranks
    metrics: dict[str, Any] = field(default_factory=dict)  # extra entries for metrics.jsonl
    record_fields: dict[str, Any] = field(default_factory=dict)  # extra fields of `records.Step`
    fingerprint: torch.Tensor | None = None  # from `Fingerprinter.take`
    means: dict[str, float] = field(default_factory=dict)  # of the workload's other metrics


@dataclass(frozen=True, kw_only=True)
class EngineArgs:
    """What an engine is built from."""

    config: Train
    env: RankEnv
    workload: Workload
    initial_weights: WeightInitializer
    in_checkpoint: Container[str] = ()  # weights that need no initial value, in a resumed run
    overrides: dict[str, Any] = field(default_factory=dict)  # for the engine's native config


class Engine(ABC):
    """Holds the model and the optimizer. Every rank makes each call, in the same order."""

    data_rank: int
    data_ranks: int  # the data-parallel size
    device: torch.device
    precision: str
    parameter_count: int
    trained_count: int
    settings: dict[str, Any]  # its effective native config, written to ENGINE.json unless empty

    @abstractmethod
    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        on_gradient: ShardCallback | None = None,
    ) -> Update:
        """Accumulate gradients over the micro-batches, and update the weights.

        `weight` and the returned loss are those of the global batch. `on_gradient` is called with
        each gradient shard, before unscaling and clipping.
        """

    @abstractmethod
    def evaluate(
        self, micro_batches: Iterable[Batch], measure: Sums | None = None
    ) -> dict[str, float]:
        """Return the workload's validation metrics or `measure`'s, summed over all batches."""

    @abstractmethod
    def shards(self, updates: int | None = None) -> Iterator[TensorShard]:
        """Yield all that training changes: buffers, fp32 weights and optimizer state.

        With `updates`, the caller overwrites each shard with its state after that many updates.
        """

    def load(self, fill: ShardCallback, updates: int) -> None:
        """Restore the state after `updates` updates. `fill` writes a shard's saved values."""
        for shard in self.shards(updates):
            fill(shard)

    @contextlib.contextmanager
    def profile(self) -> Iterator[dict[str, Any]]:
        """Wrap a profiled step. On exit, the dict holds the spec's `profile_sections`."""
        yield {}

    def close(self) -> None:  # noqa: B027 (optional)
        """Release anything that would outlive the process, such as swap files."""
