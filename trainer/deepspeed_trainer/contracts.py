"""The public API of a workload: its model, its samples and its loss."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from dsjob_runtime.rank import records

T = TypeVar("T")
Tensors = dict[str, torch.Tensor]
Measure = Callable[[Callable[..., Any], Tensors], torch.Tensor]  # takes a model and a batch

# The tensors that the trainer adds to a batch, for a workload's two optional `Measure`s.
REFERENCE, BATCH_MEAN = "reference", "batchMean"

# Raised when the same settings and files come to mean other tokens or other trained weights.
RUN_VERSION = 2


class Work(NamedTuple):
    """The size of a batch. All of it is known before the forward pass."""

    weight: float = 0  # the number of terms in its summed loss
    samples: float = 0
    tokens: float = 0
    flops: float = 0  # model FLOPs, forward and backward, without recomputation; 0 if unknown
    hardware_flops: float = 0  # with padding, and with recomputation if `Context.recomputes`


@dataclass(frozen=True)
class Batch:
    """A micro-batch. One with zero weight is padding, which keeps its rank in the collectives."""

    tensors: Tensors
    work: Work

    def with_tensors(self, tensors: Tensors) -> "Batch":
        """Return a copy with more tensors."""
        return Batch(self.tensors | tensors, self.work)


class Samples(ABC):
    """A map-style dataset that builds its batches. Several threads read it at once."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        """Collate these samples. Seed any RNG only from the run's seed, the epoch and the index."""

    def lengths(self) -> NDArray[np.integer] | None:
        """Return each sample's length, or None if all are equally long."""
        return None

    def for_validation(self) -> "Samples":
        """Return the same samples without augmentation, for a held-out split."""
        return self

    def stretches(self) -> Sequence[int] | None:
        """Return the number of samples in each shard, if the data is read one file at a time.

        An epoch then shuffles the order of the shards, and the samples within each shard.
        """
        return None

    def mixture(self) -> Sequence[tuple[int, float]] | None:
        """Return the size and the weight of each source, if the samples are several in a row.

        Each step then draws from the sources in proportion to their weights.
        """
        return None

    def prefetch(self, index: int) -> None:  # noqa: B027 (optional)
        """Start loading the shard that holds this sample, which is read next."""


class Share(NamedTuple):
    """A rank's index in a parallel group, and the group's size."""

    rank: int
    ranks: int


WHOLE = Share(0, 1)  # not partitioned

# Takes a query, a key and a value. They and the result are (batch, sequence, heads, head size).
Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class SequenceGroup(Protocol):
    """A sequence-parallel group: each rank holds a slice of the same samples' tokens."""

    def across(self, attention: Attention) -> Attention:
        """Wrap an attention function so that it sees all tokens, for a subset of the heads."""

    def sum(self, part: torch.Tensor) -> torch.Tensor:
        """All-reduce a tensor, with gradients. Every rank must compute the same loss from it."""


class CacheGroup:
    """The ranks that see the same cache, and can share the work of filling it in `Workload.open`.

    Every rank of the job must make the same calls. If an action raises JobError, all ranks do.
    This class is a group of one.
    """

    share = WHOLE
    cores = 1  # that each rank may use

    def run_on_all(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank, and return the group's results."""
        return [action()]

    def run_on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on the group's first rank, and return its result on all."""
        return self.run_on_all(lambda: [] if self.share.rank else [action()])[0][0]

    def warn(self, notices: Iterable[records.Notice]) -> None:
        """Send notices that every rank has, once."""
        for notice in () if self.share.rank else notices:
            records.send(notice)


@dataclass(frozen=True)
class Context:
    """What a workload knows about its run."""

    seed: int
    storage: Path  # the base of relative paths
    cache: Path  # a folder for the workload, kept until the run succeeds
    # Values that `prepare` resolved and that are fixed for the run, such as a branch's commit.
    pins: dict[str, str] = field(default_factory=dict)
    init_from: str | None = None  # the source of the initial weights, if not the workload
    recomputes: bool = False  # whether activation checkpointing is on, and not selective
    sequence: Share = WHOLE  # this rank's slice of each sample's tokens
    stage: Share = WHOLE  # this rank's pipeline stage
    needs_weights: bool = True  # an estimate needs only the shapes of a pretrained model
    local_ranks: int = 1  # the ranks that share this worker's memory
    # The version of the rules that the run began with. Its checkpoints depend on them.
    run_version: int = RUN_VERSION
    frozen: Path | None = None  # the folder where the run keeps what it needs of `init_from`
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # of the run that is resumed
    shared_cache: Path | None = None  # a folder that outlives the run, and that other jobs use too
    group: CacheGroup = field(default_factory=CacheGroup)
    downloads: Path | None = None  # where to cache models and data sets, if not in `storage`
    compiles: bool = False  # whether `train.compile` is on
    only_exports: bool = False  # the model is built to export a checkpoint, and never runs


class Segment(NamedTuple):
    """A piece of a sample's text."""

    text: str
    trained: bool  # whether the loss counts its tokens


class Layer(NamedTuple):
    """The smallest unit that can be assigned to a pipeline stage."""

    modules: Sequence[torch.nn.Module]  # every module that `forward` uses
    # Takes the previous layer's output and the micro-batch. The last layer returns the summed loss.
    forward: Callable[[torch.Tensor, Tensors], torch.Tensor]
    cost: float  # FLOPs for a typical sample


class Workload(ABC):
    """A model, its data and its loss. An export calls neither `prepare` nor `open`."""

    name = "custom"  # recorded in exports, for `dsjob predict`
    # If true, `initial_weight` supplies every weight, so `build_model` need not initialize any.
    # Only then can an engine build the model without holding all of it in host memory.
    weights_by_name = False
    sequence_group: SequenceGroup | None = None  # set by the engine before it builds the model
    # Returns a row of numbers for each sample of a batch. The trainer computes them once, with the
    # initial weights, and keeps them with the run. Batches then have their rows as `REFERENCE`.
    reference_scores: Measure | None = None
    # Returns a sum over a batch. Before a step or a validation, the trainer adds it up over all the
    # samples and divides it by their weight, with no gradients. Batches have that as `BATCH_MEAN`.
    batch_statistic: Measure | None = None

    def __init__(self, options: Any, context: Context) -> None:
        self.options = options
        self.context = context

    def prepare(self) -> None:  # noqa: B027 (optional)
        """Download, validate and cache the data. This runs on one rank per cache folder."""

    def open(self) -> None:  # noqa: B027 (optional)
        """Open what `prepare` cached. This runs on every rank."""

    def data_fingerprints(self) -> dict[str, str]:
        """Return a digest of the data behind each setting, keyed by the setting's path.

        A run resumes only if the digests are unchanged.
        """
        return {}

    def model_fingerprints(self) -> dict[str, str]:
        """Return digests as `data_fingerprints` does, for the files that an export also needs."""
        return {}

    @abstractmethod
    def training_samples(self) -> Samples: ...

    def validation_samples(self) -> Samples | None:
        return None

    def describe_data(self) -> dict[str, dict[str, Any]]:
        """Return statistics of the data behind each setting, for `dsjob inspect`."""
        return {}

    def show_sample(self, tensors: Tensors) -> list[Segment]:
        """Return a batch of one sample as text, for `dsjob inspect` and the job's log."""
        return []

    @abstractmethod
    def build_model(self) -> torch.nn.Module:
        """Build the model in fp32. The engine seeds PyTorch first, and may set the device."""

    def layers(self, model: Any) -> list[Layer]:
        """Split the model into pipeline layers. Its parameters are still on the meta device."""
        raise NotImplementedError

    def initial_weight(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        """Return a parameter's or buffer's initial value, or None to keep it as it was built."""
        return None

    @abstractmethod
    def summed_loss(self, model: Callable[..., Any], tensors: Tensors) -> torch.Tensor | Tensors:
        """Return the sum of the batch's `work.weight` loss terms, in fp32.

        To report other metrics too, return a dict of sums, with the loss as `loss`. Each is divided
        by the weight. Every batch must give the same names and shapes, and a vector's elements are
        reported as `name/0`, `name/1` and so on.
        """

    def summed_measures(self, model: Callable[..., Any], tensors: Tensors) -> Tensors:
        """Return summed validation metrics, including `loss`. Each is divided by the weight."""
        sums = self.summed_loss(model, tensors)
        return sums if isinstance(sums, dict) else {"loss": sums}

    def final_measures(self, means: dict[str, float]) -> dict[str, float]:
        """Return the metrics to report, such as the square root of a mean.

        This gets each validation's means, and each step's if `summed_loss` returns a dict.
        """
        return means

    def exported_name(self, name: str) -> str | None:
        """Return a weight's name in an export, or None if it is not exported separately."""
        return name

    def exported_weight(self, name: str, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Return the value to export for a weight, which may be merged from several."""
        return weights[name]

    def saved_tensors(
        self, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> Iterable[tuple[str, torch.Tensor]]:
        """Yield the tensors of an export's files, given the weights by their exported names."""
        return ((n, w.to(dtype) if w.is_floating_point() else w) for n, w in weights.items())

    def finish_export(  # noqa: B027 (optional)
        self, folder: Path, weights: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> None:
        """Write the files that belong beside the exported weights in `folder`."""

    def export_adapter(self, folder: Path, weights: Mapping[str, torch.Tensor]) -> None:
        """Write an export that has only the LoRA adapter."""
        raise NotImplementedError

    def read_export(self, folder: Path) -> Mapping[str, torch.Tensor] | None:
        """Undo `saved_tensors` for `initFrom`, or return None to take the files as they are."""
        return None

    def finish_import(  # noqa: B027 (optional)
        self, source: Path, weights: Mapping[str, torch.Tensor], frozen: Path
    ) -> None:
        """Copy what the run needs of the export `source`, besides its frozen weights."""

    def conclude(self, model: Path) -> dict[str, Any]:
        """Return extra entries for result.json, given a local folder with the final export."""
        return {}


# Names that release 0.1 offered here, and where they are now.
_MOVED = {
    "Block": "deepspeed_trainer.engines.base:Block",
    "Chunks": "dsjob_runtime.rank.records:Chunks",
    "Engine": "deepspeed_trainer.engines.compat:Engine",
    "FirstWeights": "deepspeed_trainer.engines.base:WeightInitializer",
    "GRADIENT": "deepspeed_trainer.engines.base:GRADIENT",
    "MovesChunks": "deepspeed_trainer.engines.compat:MovesChunks",
    "Piece": "deepspeed_trainer.engines.base:TensorShard",
    "Placement": "deepspeed_trainer.engines.chunked.placements:Placement",
    "Rates": "deepspeed_trainer.engines.base:Rates",
    "Update": "deepspeed_trainer.engines.compat:Update",
    "WEIGHT": "deepspeed_trainer.engines.base:WEIGHT",
}


def __getattr__(name: str) -> Any:
    if name not in _MOVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = _MOVED[name].partition(":")
    return getattr(importlib.import_module(module), attribute)
