"""Opens a job's workload as cheaply as possible, and takes a batch from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.contracts import Batch, Context, Share, Workload
from deepspeed_trainer.data.splits import split
from deepspeed_trainer.registry import make_workload
from deepspeed_trainer.sizing.tracing import longest_sample

_DATA_SOURCE_FIELDS = (
    "path",
    "paths",
    "dataset",
    "subset",
    "revision",
    "split",
    "mix",
    "validationSplit",
    "shards",
    "labels",
    "validationPath",
    "validationLabels",
    "augment",
)
_BYTE_VALUES = 256
_FLOPS_SAMPLES = 8  # their mean is used for all samples


@dataclass(frozen=True)
class Probe:
    """An opened workload, and what was measured of its samples."""

    workload: Workload
    batch: Batch  # of its longest sample
    flops: float  # per typical sample
    tokens: float  # likewise
    samples: int | None  # in an epoch, if the real data was read
    notes: list[str]


def probe_workload(train: Train, storage: Path, cache: Path) -> Probe:
    """Open a workload, with synthetic data if it supports that.

    The real corpus may take hours to read, or exist only on the cluster.
    """
    notes: list[str] = []
    given = train.as_given()
    data: Any = getattr(train.workload, "data", None)
    substitutes = getattr(data, "synthetic", False) is None  # the field exists, and is unset
    if substitutes:
        notes += _use_synthetic_data(train.workload_name, given[train.workload_name])
        train = Train.model_validate(given)
    sequence = Share(0, train.parallel.sequence)
    context = Context(
        seed=train.seed, storage=storage, cache=cache, needs_weights=False, sequence=sequence
    )
    workload = make_workload(train, context)
    workload.prepare()
    workload.open()
    if workload.reference_scores:
        notes.append("The time leaves out the reference pass: one forward pass over all samples.")
    samples = workload.training_samples() if substitutes else split(train, workload)[0]
    lengths = samples.lengths()
    batch = longest_sample(samples)
    indices = [0] if lengths is None else range(0, len(samples), -(-len(samples) // _FLOPS_SAMPLES))
    work = batch.work if lengths is None else samples.batch(indices, 0).work
    return Probe(
        workload=workload,
        batch=batch,
        flops=work.flops / len(indices),
        tokens=work.tokens / len(indices),
        samples=None if substitutes else len(samples),
        notes=notes,
    )


def _use_synthetic_data(name: str, settings: dict[str, Any]) -> list[str]:
    """Edit a workload's settings in place, and return notes on the assumptions."""
    notes = ["The data was not read: every sample is assumed to have full length."]
    data = {key: value for key, value in settings["data"].items() if key not in _DATA_SOURCE_FIELDS}
    # With no tokenizer, gpt reads text as bytes.
    settings["data"] = data | {"synthetic": {"vocabulary": _BYTE_VALUES} if name == "gpt" else {}}
    if settings.pop("classify", None) is not None:
        notes.append("The model is assumed to have the masked-LM head, which is the larger one.")
    return notes
