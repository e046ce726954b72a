"""What an engine and a workload are. They know these contracts, never each other or the loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from dsjob_runtime.rank.records import Chunks

Tensors = dict[str, torch.Tensor]


class Work(NamedTuple):
    """What a batch amounts to. All of it is known before the forward pass."""

    weight: float = 0  # the number of terms in its summed loss
    samples: float = 0
    tokens: float = 0
    flops: float = 0  # of the model, forward and backward, without recomputation; 0 if unknown
    hardware_flops: float = 0  # with padding, and with recomputation if the context says so


@dataclass(frozen=True)
class Batch:
    """A micro-batch. One of no weight only keeps its rank in step with the others."""

    tensors: Tensors
    work: Work


class Samples(ABC):
    """Data that can be read in any order, by several threads at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        """Any chance in a sample must come from the seed, the epoch and its index alone."""

    def lengths(self) -> NDArray[np.integer] | None:
        """Each sample's length, where they differ."""
        return None

    def for_validation(self) -> "Samples":
        """The same with no augmentation, for those that are held out."""
        return self

    def stretches(self) -> Sequence[int] | None:
        """For data that is read a file at a time: the number of samples in each. An epoch then
        shuffles the files, and the samples within each."""
        return None

    def prefetch(self, index: int) -> None:  # noqa: B027 (optional)
        """The stretch that has this sample comes next."""


class Share(NamedTuple):
    """A rank's place among those that divide something."""

    rank: int
    ranks: int


WHOLE = Share(0, 1)


# From a query, a key and a value. All four are by sample, token, head and a head's values.
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class SequenceGroup(Protocol):
    """The ranks that each have a stretch of the same samples' tokens."""

    def across(self, attention: Attention) -> Attention:
        """The given one then sees all tokens, for some of the heads."""

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """Every rank must go on from it to the same loss."""


@dataclass(frozen=True)
class Context:
    seed: int
    storage: Path  # where relative paths start
    cache: Path  # the workload's own folder, kept until the run succeeds
    # What `prepare` resolved and the run must keep to, such as a branch's commit.
    pins: dict[str, str] = field(default_factory=dict)
    init_from: str | None = None  # where the first weights came from, if not from the workload
    recomputes: bool = False  # activations are checkpointed
    sequence: Share = WHOLE  # of each sample's tokens
    stage: Share = WHOLE  # of a pipeline
    needs_weights: bool = True  # an estimate needs only the shape of a pretrained model


class Layer(NamedTuple):
    """The least that a pipeline's stage can have."""

    modules: Sequence[torch.nn.Module]  # all that it uses
    # From the layer before and the micro-batch. The last one gives the summed loss.
    forward: Callable[[torch.Tensor, Tensors], torch.Tensor]
    cost: float  # FLOPs, for a typical sample


class Workload(ABC):
    """A model, its data and its loss. An export calls neither `prepare` nor `open`."""

    name = "custom"  # an export tells it, for `dsjob predict`
    # If true, `build_model` need not set any weight, since `initial_weight` gives each by name.
    # Only then can ZeRO-3 build the model already sharded.
    weights_by_name = False
    sequence_group: SequenceGroup | None = None  # an engine sets it before it builds the model

    def __init__(self, options: Any, context: Context) -> None:
        self.options = options
        self.context = context

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Download, check and cache what is costly. One rank does it for a shared cache."""

    def open(self) -> None:  # noqa: B027 (optional)
        """Open what was prepared. Every rank does it."""

    def data_fingerprints(self) -> dict[str, str]:
        """A digest of the contents behind each setting that names data, by the setting's path. A
        run resumes only with the same ones."""
        return {}

    def model_fingerprints(self) -> dict[str, str]:
        """The same, for what an export needs too."""
        return {}

    @abstractmethod
    def training_samples(self) -> Samples: ...

    def validation_samples(self) -> Samples | None:
        return None

    @abstractmethod
    def build_model(self) -> torch.nn.Module:
        """The model, in fp32. An engine calls this inside a context of its own, after seeding."""

    def layers(self, model: Any) -> list[Layer]:
        """That model, for a pipeline. It has no values in it yet."""
        raise NotImplementedError

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        """A parameter's or buffer's first value. None keeps the one that it was built with."""
        return None

    @abstractmethod
    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor:
        """The sum of `work.weight` terms, in fp32."""

    def summed_measures(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        """For validation, which divides each by the weight. One of them is `loss`."""
        return {"loss": self.summed_loss(model, tensors)}

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        """What a validation reports, such as the root of one of those means."""
        return means

    def exported_name(self, name: str) -> str | None:
        """What a weight is called in an export. None if it has no place of its own there."""
        return name

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return weights[name]

    def finish_export(  # noqa: B027 (optional)
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        """Write what belongs beside the weights in `folder`."""

    def conclude(self, model: Path) -> dict[str, Any]:
        """Additions to result.json, given the final export."""
        return {}


WEIGHT, GRADIENT = "weight", "gradient"


class Block(NamedTuple):
    """The part of a tensor that `narrow` gives."""

    dim: int
    start: int
    length: int


@dataclass(frozen=True)
class TensorShard:
    """Values that a rank holds, and where they lie in a whole tensor. Checkpoints are made of
    pieces, so that what one layout of ranks saved, any other can load."""

    name: str  # of a parameter or buffer
    kind: str  # WEIGHT, GRADIENT, or the optimizer's name for a tensor of its state
    values: torch.Tensor  # the engine's own memory, valid until the next piece is asked for
    shape: tuple[int, ...]  # of the whole tensor
    block: Block | None = None  # the part of it that this rank deals with, if not all
    start: int = 0  # in the flattened block
    owned: bool = True  # true on just one of the ranks that hold these values


Piece = TensorShard  # its name in the first release


class Rates(NamedTuple):
    lr: float
    momentum: float | None = None
    loss_scale: float = 1.0


class Update(NamedTuple):
    loss: float
    gradient_norm: float  # before clipping. In fp16 the step was skipped if it is not finite.
    phases: dict[str, float]  # seconds forward, backward and in the optimizer
    own_seconds: float | None = None  # of work in which this rank waited for no other
    chunks: Chunks | None = None


# A weight's first value by its name and shape, or None to leave it as it is.
FirstWeights = Callable[[str, torch.Size], torch.Tensor | None]


class Engine(Protocol):
    """Every rank makes each call, in the same order."""

    data_rank: int
    data_ranks: int  # how many different shares of a step's samples there are
    device: torch.device
    precision: str
    parameter_count: int
    trained_count: int
    settings: dict[str, Any]  # the engine's own config as it runs, if it has one

    def train_step(
        self,
        micro_batches: Sequence[Batch],
        weight: float,
        rates: Rates,
        watch: Callable[[TensorShard], None] | None = None,
    ) -> Update:
        """`weight` is the global batch's, and so is the loss. `watch` is shown the gradient, still
        scaled and not yet clipped."""

    def evaluate(self, micro_batches: Iterable[Batch]) -> dict[str, float]:
        """The workload's measures, summed over all ranks' batches. Nothing is learnt."""

    def pieces(self) -> Iterator[TensorShard]:
        """All that training changes: buffers, fp32 weights and the optimizer's state."""

    def load(self, fill: Callable[[TensorShard], None], updates: int) -> None:
        """Have each piece filled, and go on as after that many updates."""

    def close(self) -> None: ...


class Placement(NamedTuple):
    time: float  # by the monotonic clock
    kind: str
    chunk: int
    tier: str | None  # from then on. None: it is no more.


@runtime_checkable
class MovesChunks(Protocol):
    """An engine that has more to tell a profile."""

    def placements(self) -> AbstractContextManager[list[Placement]]:
        """Where each chunk is now, and then each move ordered before the context ends."""
