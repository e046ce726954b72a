"""The JSON files of a run's folder. Each states its format's version."""

import json
import os
from pathlib import Path
from typing import Any

from dsjob_runtime import failures
from dsjob_runtime.failures import JobError

FORMAT_VERSION = 1


def write(path: Path, contents: dict[str, Any]) -> None:
    """In place and durably. There is no rename, which bucket mounts lack."""
    with path.open("w", encoding="utf-8") as file:
        json.dump({"formatVersion": FORMAT_VERSION, **contents}, file, indent=2, allow_nan=False)
        file.write("\n")
        file.flush()
        os.fsync(file.fileno())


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
