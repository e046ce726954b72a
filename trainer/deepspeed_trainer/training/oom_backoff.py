"""After a GPU ran out of memory, the next attempt takes smaller micro-batches."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.config.train import Train
from deepspeed_trainer.config.watching import Validation
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError
from dsjob_runtime.rank import records

_TRAINING, _VALIDATION = "train.microBatchSize", "train.validation.batchSize"


def _note(folder: Path) -> Path:
    """It binds this job only: the next may have other GPUs."""
    return folder / f"batches-{os.environ['DSJOB_JOB_ID']}"


def _noted(folder: Path) -> dict[str, int]:
    try:
        return dict(json.loads(_note(folder).read_bytes()))
    except (OSError, ValueError):
        return {}


def shrunk(config: Train, folder: Path, world: Communicator) -> Train:
    """The settings, within what earlier attempts have learnt."""
    notes = world.gather(_noted(folder))
    limits = {field: min(n[field] for n in notes if field in n) for note in notes for field in note}
    if size := limits.get(_TRAINING):
        config = config.model_copy(update={"micro_batch_size": size})
    if size := limits.get(_VALIDATION):
        validation = (config.validation or Validation()).model_copy(update={"batch_size": size})
        config = config.model_copy(update={"validation": validation})
    for field, size in limits.items() if world.rank == 0 else ():
        message = f"Going on with {field} at {size}, to fit the GPU. The global batch is the same."
        records.send(records.Notice("SmallerMicroBatch", message, warning=True))
    return config


@contextlib.contextmanager
def shrinking(folder: Path, size: int, validating: bool = False) -> Iterator[None]:
    """The other ranks are inside a collective by then, so only a new attempt can go on."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        if size == 1:
            raise
        field, smaller = _VALIDATION if validating else _TRAINING, (size + 1) // 2
        folder.mkdir(exist_ok=True)
        _note(folder).write_text(json.dumps(_noted(folder) | {field: smaller}))
        message = f"Rank {os.environ['RANK']} ran out of GPU memory with {field} at {size}."
        raise JobError(
            failures.GPU_OUT_OF_MEMORY, f"{message} Trying {smaller}.", mended=True
        ) from error
