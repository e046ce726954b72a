"""The versioned JSON files of a run. The operator imports this, so it must not import torch."""

import json
from pathlib import Path
from typing import Any

from deepspeed_trainer.storage.base import Guard, Storage
from deepspeed_trainer.storage.folder import FolderStorage
from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

FORMAT_VERSION = 1


def save(
    folder: Storage,
    name: str,
    contents: dict[str, Any],
    guard: Guard = lambda: None,
    version: int = FORMAT_VERSION,
    indent: int | None = 2,
) -> None:
    """Write a file durably, unless `guard` raises."""
    text = json.dumps({"formatVersion": version, **contents}, indent=indent, allow_nan=False)
    folder.commit(name, f"{text}\n".encode(), guard)


def load(folder: Storage, name: str, newest: int = FORMAT_VERSION) -> dict[str, Any] | None:
    """Return a file's contents, or None if it is missing or is not a complete file from `save`."""
    try:
        contents: dict[str, Any] = json.loads(folder.read(name))
        version = int(contents["formatVersion"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    if version > newest:
        raise JobError(
            failures.OUTPUT_CONFLICT,
            f"{folder}/{name} has format {version}, but this dsjob reads only up to format "
            f"{newest}. Upgrade dsjob.",
        )
    return contents


def read(path: Path) -> dict[str, Any] | None:
    """Load a file by its local path."""
    return load(FolderStorage(path.parent), path.name)


def describe_best(best: dict[str, Any], run: Path | str) -> str:
    """Say which step had the lowest validation loss, and where its export is, from result.json."""
    score = f"Best validation loss: {best['loss']:.4f} at step {best['step']}"
    if "model" in best:
        return f"{score}, exported to {run}/{best['model']}"
    return f"{score}, which was not exported. train.export.best would keep it."
