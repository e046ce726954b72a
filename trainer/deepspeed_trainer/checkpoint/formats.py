"""The JSON files of a run's folder. Each states its format's version."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

FORMAT_VERSION = 1


def write(path: Path, contents: dict[str, Any]) -> None:
    """In place and durably. There is no rename, which bucket mounts lack."""
    text = json.dumps({"formatVersion": FORMAT_VERSION, **contents}, indent=2, allow_nan=False)
    with path.open("w", encoding="utf-8") as file:
        file.write(text + "\n")
        file.flush()
        os.fsync(file.fileno())
    for folder in path.parents[:2]:  # or a power cut could lose the new names
        with contextlib.suppress(OSError):  # not every file system can
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read(path: Path) -> dict[str, Any] | None:
    """None if the file is absent, or is not one that `write` finished."""
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        version = int(contents["formatVersion"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    if version > FORMAT_VERSION:
        raise JobError(
            failures.OUTPUT_CONFLICT,
            f"{path} has format {version}, and this dsjob knows {FORMAT_VERSION}. Upgrade it.",
        )
    return contents
