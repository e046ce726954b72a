"""The settings of the `chunked` engine."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from deepspeed_trainer.config.base import FilePath, Model
from deepspeed_trainer.config.optimizing import Optimizer
from deepspeed_trainer.config.placement import Offload, Parallel

_SIZE = r"^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$"

Size = Annotated[str, Field(pattern=_SIZE, max_length=20)]


class Chunks(Model):
    """Where the chunked engine keeps the model's state. Sizes are such as 512Mi or 1.5G."""

    gpu_memory: Size | None = None
    """The most that chunks take of each GPU. By default, what the first step leaves free."""
    host_memory: Size | None = None
    """The most that they take of a worker's memory. By default, what its limit leaves free."""
    path: FilePath | None = None
    """A folder on a fast disk of each worker, for the rest. Without it no disk is used."""
    disk_space: Size | None = None
    """The most that a worker's chunks take there. By default, all that is free."""
    offload_activations: bool = False
    """Keep activations in host memory until the backward pass, or with no GPU in `path`."""

    def conflicts(
        self, parallel: Parallel, offload: Offload, optimizer: Optimizer
    ) -> Iterator[tuple[str, str]]:
        refused = "can't be used with the chunked engine"
        for field in parallel.changed(*Parallel.model_fields):
            yield f"parallel.{field}", f"{refused}, which shards all state among the ranks itself"
        if offload != Offload():
            yield "offload", f"{refused}, whose tiers are in train.chunks"
        if optimizer.needs_whole_weights:
            yield "optimizer.name", f"{optimizer.name} {refused}, which has adamw and adam"
        if self.disk_space and not self.path:
            yield "chunks.diskSpace", "needs chunks.path"


def in_bytes(size: str | None) -> int | None:
    if not (match := re.match(_SIZE, size or "")):
        return None
    base = 1024 if match[2].endswith("i") else 1000
    return int(float(match[1]) * base ** ("KMGT".index(match[2][0].upper()) + 1))
