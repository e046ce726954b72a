"""A run's first weights: from `initFrom` where it has them, and otherwise from the workload."""

import shutil
from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from deepspeed_trainer.contracts import Workload
from deepspeed_trainer.weights import WeightFiles, stored_tensors, write_weights
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records


@dataclass(frozen=True)
class Start:
    workload: Workload
    taken: Mapping[str, torch.Tensor]  # by exported name
    saved: Container[str] = ()  # a checkpoint is about to overwrite these

    def __call__(self, name: str, shape: torch.Size) -> torch.Tensor | None:
        if name in self.saved:
            return None
        if (key := self.workload.exported_name(name)) and key in self.taken:
            return self.taken[key]
        return self.workload.initial_weight(name, shape)


def skeleton(workload: Workload) -> dict[str, torch.Tensor]:
    """The model's tensors, with no values in them if the workload gives those by name."""
    torch.manual_seed(workload.context.seed)
    with torch.device("meta" if workload.weights_by_name else "cpu"):
        return stored_tensors(workload.build_model())


def take_over(source: Path, workload: Workload, frozen: Path) -> None:
    """Check an export against the model. Checkpoints hold no frozen weights, so copy those to
    `frozen`: from its first checkpoint on, the run does not need its source."""
    try:
        weights = WeightFiles(source)
    except ValueError as error:
        raise refusal(str(error)) from error
    named = ((workload.exported_name(name), t) for name, t in skeleton(workload).items())
    wanted = {key: tensor for key, tensor in named if key}
    if not (common := [key for key in wanted if key in weights]):
        raise refusal(f"{source} has none of this model's weights, such as {next(iter(wanted))}")
    for key in common:
        if (theirs := list(weights.shapes[key])) != (ours := list(wanted[key].shape)):
            raise refusal(f"{key} has the shape {theirs} there, and {ours} in this model")
    for names, words in (
        (wanted.keys() - weights.keys(), "of this model start anew, as initFrom lacks them"),
        (weights.keys() - wanted.keys(), "in initFrom have no place in this model"),
    ):
        if names:
            message = f"{len(names)} weight(s) {words}: {', '.join(sorted(names)[:5])}"
            records.send(records.Notice("PartialInit", message, warning=True))

    shutil.rmtree(frozen, ignore_errors=True)
    parameters = [key for key in common if isinstance(wanted[key], torch.nn.Parameter)]
    if kept := [key for key in parameters if not wanted[key].requires_grad]:
        write_weights(((key, weights[key]) for key in kept), frozen)


def refusal(problem: str) -> JobError:
    return JobError(failures.INVALID_DATA, f"spec.train.initFrom: {problem}")
