"""The training and validation splits of a workload's samples."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.config.monitoring import Validation
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Samples, Workload
from deepspeed_trainer.data.sampling import MixtureOrder, SampleOrder
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


@dataclass(frozen=True)
class Subset(Samples):
    """A view of some samples, in their original order."""

    source: Samples
    count: int
    source_index: Callable[[int], int]  # increasing

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        return self.source.batch([self.source_index(index) for index in indices], epoch)

    def lengths(self) -> NDArray[np.integer] | None:
        if (lengths := self.source.lengths()) is None:
            return None
        return lengths[np.fromiter(map(self.source_index, range(self.count)), np.int64, self.count)]

    def stretches(self) -> list[int] | None:
        if (sizes := self.source.stretches()) is None:
            return None
        return [size for size in self._sizes_within(sizes) if size]

    def mixture(self) -> list[tuple[int, float]] | None:
        if (sources := self.source.mixture()) is None:
            return None
        sizes, weights = zip(*sources, strict=True)
        return list(zip(self._sizes_within(sizes), weights, strict=True))

    def prefetch(self, index: int) -> None:
        self.source.prefetch(self.source_index(index))

    def _sizes_within(self, sizes: Sequence[int]) -> list[int]:
        """Return how many samples the view has of each consecutive part of the source."""
        starts = itertools.accumulate(sizes, initial=0)
        bounds = [
            bisect.bisect_left(range(self.count), start, key=self.source_index) for start in starts
        ]
        return [end - start for start, end in itertools.pairwise(bounds)]


def split(config: Train, workload: Workload) -> tuple[Samples, Samples | None]:
    """Return the training and validation samples, with `holdOut` and `limit` applied."""
    training, validation = workload.training_samples(), workload.validation_samples()
    settings = config.validation or Validation()
    if not len(training) or (validation is not None and not len(validation)):
        which = "validate" if len(training) else "train"
        raise JobError(failures.INVALID_DATA, f"The workload has no samples to {which} on.")
    if settings.hold_out:
        if validation is not None:
            raise _invalid("validation.holdOut", "the workload already has validation data")
        training, validation = hold_out(training, settings.hold_out)
        if not all(size for size, _ in training.mixture() or ()):
            raise _invalid("validation.holdOut", "it takes all the samples of a source of the mix")
    if validation is None:
        stop = config.early_stop
        needs_validation = {
            "validation": config.validation,
            "earlyStop": stop.patience or stop.validation_limit,
            "export.best": config.export.best,
        }
        for field, is_set in needs_validation.items():
            if is_set:
                problem = "there is no validation data. Add some, or set validation.holdOut"
                raise _invalid(field, problem)
    elif settings.limit and settings.limit < len(validation):
        limit, count = settings.limit, len(validation)
        validation = Subset(validation, limit, lambda index: index * count // limit)
    return training, validation


def training_order(config: Train, training: Samples) -> SampleOrder:
    """Return the order in which a run takes its training samples."""
    size = config.global_batch_size
    seed = config.seed if config.loader.shuffle else None
    lengths = training.lengths() if config.loader.group_by_length else None
    if sources := training.mixture():
        return MixtureOrder(sources, size, seed, lengths)
    return SampleOrder(len(training), size, seed, lengths, shard_sizes=training.stretches())


def hold_out(samples: Samples, fraction: float) -> tuple[Samples, Samples]:
    """Split off evenly spaced samples for validation, so that every source is represented."""
    held = max(1, round(len(samples) * fraction))
    if (kept := len(samples) - held) < 1:
        raise _invalid(
            "validation.holdOut", f"it leaves none of {len(samples)} sample(s) to train on"
        )
    return (
        Subset(samples, kept, lambda index: index + index * held // kept),
        Subset(samples.for_validation(), held, lambda index: index - (-(index + 1) * kept // held)),
    )


def _invalid(field: str, problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.{field}: {problem}")
