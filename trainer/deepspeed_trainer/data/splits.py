"""The samples to train on, and those to validate on."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.watching import Validation
from deepspeed_trainer.contracts import Batch, Samples, Workload
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError


@dataclass(frozen=True)
class Subset(Samples):
    whole: Samples
    count: int
    place: Callable[[int], int]  # from an index here to one in the whole, in the same order

    def __len__(self) -> int:
        return self.count

    def batch(self, indices: Sequence[int], epoch: int) -> Batch:
        return self.whole.batch([self.place(index) for index in indices], epoch)

    def lengths(self) -> NDArray[np.integer] | None:
        if (lengths := self.whole.lengths()) is None:
            return None
        return lengths[np.fromiter(map(self.place, range(self.count)), np.int64, self.count)]

    def stretches(self) -> list[int] | None:
        if (sizes := self.whole.stretches()) is None:
            return None
        starts = itertools.accumulate(sizes, initial=0)
        bounds = [bisect.bisect_left(range(self.count), start, key=self.place) for start in starts]
        return [end - start for start, end in itertools.pairwise(bounds) if end > start]

    def prefetch(self, index: int) -> None:
        self.whole.prefetch(self.place(index))


def split(config: Train, workload: Workload) -> tuple[Samples, Samples | None]:
    training, validation = workload.training_samples(), workload.validation_samples()
    settings = config.validation or Validation()
    if not len(training) or (validation is not None and not len(validation)):
        which = "validate" if len(training) else "train"
        raise JobError(failures.INVALID_DATA, f"The workload has no samples to {which} on.")
    if settings.hold_out:
        if validation is not None:
            raise _refusal("validation.holdOut", "the workload has validation data of its own")
        training, validation = hold_out(training, settings.hold_out)
    if validation is None:
        stop = config.early_stop
        for field, wanted in {
            "validation": config.validation,
            "earlyStop": stop.patience or stop.validation_limit,
            "export.best": config.export.best,
        }.items():
            if wanted:
                problem = "there is no validation data. Name some, or set validation.holdOut"
                raise _refusal(field, problem)
    elif settings.limit and (limit := settings.limit) < (count := len(validation)):
        validation = Subset(validation, limit, lambda index: index * count // limit)
    return training, validation


def hold_out(samples: Samples, fraction: float) -> tuple[Samples, Samples]:
    """Evenly spaced ones, so that each source has its share."""
    held = max(1, round(len(samples) * fraction))
    if (kept := len(samples) - held) < 1:
        raise _refusal(
            "validation.holdOut", f"it leaves none of {len(samples)} sample(s) to train on"
        )
    return (
        Subset(samples, kept, lambda index: index + index * held // kept),
        Subset(samples.for_validation(), held, lambda index: index - (-(index + 1) * kept // held)),
    )


def _refusal(field: str, problem: str) -> JobError:
    return JobError(failures.INVALID_SPEC, f"spec.train.{field}: {problem}")
