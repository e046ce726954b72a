"""A run's initial weights: from `initFrom` where it has them, and otherwise from the workload."""

from collections.abc import Container, Mapping, Set
from dataclasses import dataclass
from pathlib import Path

import torch

from deepspeed_trainer.contracts import Workload
from deepspeed_trainer.storage.base import Storage
from deepspeed_trainer.weights import (
    ADAPTER_CONFIG,
    ENTRY_FILES,
    WeightFiles,
    stored_tensors,
    weight_files,
    write_weights,
)
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import heartbeat, records


@dataclass(frozen=True)
class InitialWeights:
    """A `WeightInitializer` that prefers imported weights to the workload's."""

    workload: Workload
    imported: Mapping[str, torch.Tensor]  # by exported name
    in_checkpoint: Container[str] = ()  # skipped, because a checkpoint is about to overwrite them

    def __call__(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        heartbeat.heart.pulse()  # reading a large model from slow storage is not a hang
        if name in self.in_checkpoint:
            return None
        key = self.workload.exported_name(name)
        if key and key in self.imported:
            return self.imported[key]
        return self.workload.initial_weight(name, shape)


def model_tensors(workload: Workload) -> dict[str, torch.Tensor]:
    """Build the model and return its tensors, on the meta device if the workload allows that."""
    torch.manual_seed(workload.context.seed)
    with torch.device("meta" if workload.weights_by_name else "cpu"):
        return stored_tensors(workload.build_model())


def is_export(folder: Storage) -> bool:
    return any(map(folder.exists, (*ENTRY_FILES, ADAPTER_CONFIG)))


def read_export(folder: Path, workload: Workload) -> Mapping[str, torch.Tensor]:
    """Return an export's weights by their exported names."""
    try:
        if (weights := workload.read_export(folder)) is not None:
            return weights
        if not weight_files(folder):
            remedy = "Use the merged export, or set the workload's lora.adapter to it"
            raise ValueError(f"{folder} is a LoRA adapter, and not a whole model. {remedy}")
        return WeightFiles(folder)
    except ValueError as error:
        raise init_from_error(str(error)) from error


def read_frozen(frozen: Storage, workload: Workload) -> Mapping[str, torch.Tensor]:
    """Return the weights that `import_weights` kept. A workload may have kept a whole model."""
    folder = frozen.local_path()
    return read_export(folder, workload) if frozen.exists("config.json") else WeightFiles(folder)


def import_weights(source: Path, workload: Workload, frozen: Storage) -> None:
    """Validate an export against the model, and copy the weights that stay frozen to `frozen`.

    Checkpoints hold no frozen weights. With the copy, the run does not depend on `source` once it
    has a checkpoint.
    """
    weights = read_export(source, workload)
    expected = {
        key: tensor
        for name, tensor in model_tensors(workload).items()
        if (key := workload.exported_name(name))
    }
    common = [key for key in expected if key in weights]
    if not common:
        example = next(iter(expected))
        raise init_from_error(f"{source} has none of this model's weights, such as {example}")
    for key in common:
        found, needed = list(weights[key].shape), list(expected[key].shape)
        if found != needed:
            raise init_from_error(f"{key} has the shape {found} there, and {needed} in this model")
    _warn_about(expected.keys() - weights.keys(), "are not in initFrom, and are newly initialized")
    _warn_about(weights.keys() - expected.keys(), "in initFrom are not used by this model")

    frozen.remove_all()
    workload.finish_import(source, weights, frozen.local_path())
    parameters = [key for key in common if isinstance(expected[key], torch.nn.Parameter)]
    frozen_keys = [key for key in parameters if not expected[key].requires_grad]
    if frozen_keys and not weight_files(frozen.local_path()):
        tensors = ((key, weights[key]) for key in frozen_keys)
        write_weights(tensors, frozen.local_path(), local_ranks=workload.context.local_ranks)


def init_from_error(problem: str) -> JobError:
    return JobError(failures.INVALID_DATA, f"spec.train.initFrom: {problem}")


def _warn_about(names: Set[str], problem: str) -> None:
    if names:
        message = f"{len(names)} weight(s) {problem}: {', '.join(sorted(names)[:5])}"
        records.send(records.Notice("PartialInit", message, warning=True))
