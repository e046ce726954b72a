"""A job's workload, opened as cheaply as it can be, and a batch of it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Context, Workload
from deepspeed_trainer.data.splits import split
from deepspeed_trainer.registry import make_workload

_SOURCES = ("path", "paths", "shards", "labels", "validationPath", "validationLabels", "augment")
_BYTE_VALUES = 256
_TYPICAL = 8  # samples, whose mean FLOPs stand for all


@dataclass(frozen=True)
class Opened:
    workload: Workload
    batch: Batch  # of its longest sample
    flops: float  # of a typical one
    samples: int | None  # in an epoch, if the real data was read
    notes: list[str]


def open_cheaply(train: Train, storage: Path, cache: Path) -> Opened:
    """Random samples stand in for data where the workload has them, since a corpus may take hours
    to read, and be on the cluster only."""
    notes, given = list[str](), train.as_given()
    data: Any = getattr(train.workload, "data", None)
    if stands_in := getattr(data, "synthetic", False) is None:
        notes += _stand_in(train.workload_name, given[train.workload_name])
        train = Train.model_validate(given)
    context = Context(train.seed, storage, cache, needs_weights=False)
    workload = make_workload(train, context)
    workload.prepare()
    workload.open()
    samples = workload.training_samples() if stands_in else split(train, workload)[0]
    longest = 0 if (lengths := samples.lengths()) is None else int(lengths.argmax())
    batch = samples.batch([longest], 0)
    some = [0] if lengths is None else range(0, len(samples), -(-len(samples) // _TYPICAL))
    work = batch.work if lengths is None else samples.batch(some, 0).work
    return Opened(
        workload, batch, work.flops / len(some), None if stands_in else len(samples), notes
    )


def _stand_in(name: str, settings: dict[str, Any]) -> list[str]:
    notes = ["The data was not read: every sample is taken to be of full length."]
    data = {key: value for key, value in settings["data"].items() if key not in _SOURCES}
    # With no tokenizer, gpt reads text as bytes.
    settings["data"] = data | {"synthetic": {"vocabulary": _BYTE_VALUES} if name == "gpt" else {}}
    if settings.pop("classify", None) is not None:
        notes.append("It is taken to have the head for masked tokens, which is the larger.")
    return notes
