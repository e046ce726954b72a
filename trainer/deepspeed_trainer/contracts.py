"""What an engine and a workload are. They know these contracts, never each other or the loop."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

Tensors = dict[str, torch.Tensor]


class Work(NamedTuple):
    """What a batch amounts to. All of it is known before the forward pass."""

    weight: float = 0  # the number of terms in its summed loss
    samples: float = 0
    tokens: float = 0
    flops: float = 0  # of the model, forward and backward, without recomputation


@dataclass(frozen=True)
class Batch:
    """A micro-batch. One of no weight only keeps its rank in step with the others."""

    tensors: Tensors
    work: Work


class Workload(Protocol):
    def prepare(self, cache: Path) -> None:
        """Check the data and cache what is costly. One rank of those that share `cache` does it."""

    def open(self, cache: Path) -> None:
        """Open the prepared data. Every rank does it, before any of the calls below."""

    def fingerprints(self) -> dict[str, str]:
        """A digest of the contents behind each setting that names data, by the setting's path."""

    def sample_count(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch: ...

    def build_model(self) -> torch.nn.Module:
        """The model, whatever its weights. An engine calls this inside a context of its own."""

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor:
        """One parameter's first value, the same under any engine and on any number of ranks."""

    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor: ...

    def finish_export(self, folder: Path) -> dict[str, Any]:
        """Write what belongs beside the weights in `folder`. Return additions to result.json."""


class CheckpointSink(Protocol):
    """Where an engine saves. What it writes counts only once the loop has committed it."""

    folder: Path

    def write(self, path: Path, state: object) -> None: ...


class Engine(Protocol):
    """Every rank makes each call, in the same order."""

    data_rank: int
    data_ranks: int  # how many different shares of a step's samples there are
    device: torch.device
    precision: str
    parameter_count: int

    def train_step(self, micro_batches: Sequence[Batch], weight: float, lr: float) -> float:
        """Update the weights. `weight` is the global batch's, and so is the loss returned, which
        is NaN if the gradient was not finite."""

    def evaluate(self, micro_batches: Sequence[Batch]) -> float:
        """The summed loss over all ranks' batches. Nothing is learnt."""

    def layout(self) -> dict[str, Any]:
        """What must be the same for `load` to read what `save` wrote, by a name that users know."""

    def save(self, sink: CheckpointSink) -> None: ...

    def load(self, folder: Path) -> None: ...

    def named_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Each whole weight in turn, on the CPU, in the best precision that the engine holds."""
