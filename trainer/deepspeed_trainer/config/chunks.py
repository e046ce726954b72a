"""Settings of the `chunked` engine."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from deepspeed_trainer.config.base import FilePath, Model
from deepspeed_trainer.config.optimizer import Optimizer
from deepspeed_trainer.config.parallel import Offload, Parallel

_SIZE = r"^([0-9]+(?:\.[0-9]+)?)([KMGT]i|[kMGT])$"

Size = Annotated[str, Field(pattern=_SIZE, max_length=20)]


class Chunks(Model):
    """Where the chunked engine keeps model state. Sizes are quantities such as 512Mi or 1.5G."""

    gpu_memory: Size | None = None
    """Maximum memory for chunks on each GPU. Defaults to what the first step leaves free."""
    host_memory: Size | None = None
    """Maximum host memory for chunks on each worker. Defaults to what is free under its limit."""
    path: FilePath | None = None
    """Folder on each worker's fast disk, for chunks that don't fit in memory. If unset, no disk is
    used."""
    disk_space: Size | None = None
    """Maximum disk space for each worker's chunks in `path`. Defaults to all free space."""
    offload_activations: bool = False
    """Whether to offload activations until the backward pass: to host memory, or to `path` when
    there is no GPU."""

    def conflicts(
        self, parallel: Parallel, offload: Offload, optimizer: Optimizer
    ) -> Iterator[tuple[str, str]]:
        """Yield the field and the message for each setting that this engine does not support."""
        unsupported = "can't be used with the chunked engine"
        for field in parallel.changed(*Parallel.model_fields):
            yield (
                f"parallel.{field}",
                f"{unsupported}, which shards all state across ranks itself",
            )
        if offload != Offload():
            yield "offload", f"{unsupported}, whose offloading is set in train.chunks"
        if optimizer.needs_unsharded_weights:
            yield "optimizer.name", f"{optimizer.name} {unsupported}, which supports adamw and adam"
        if self.disk_space and not self.path:
            yield "chunks.diskSpace", "needs chunks.path"


def parse_size(size: str | None) -> int | None:
    """Parse a quantity such as 512Mi. Return None if there is none."""
    if not (match := re.match(_SIZE, size or "")):
        return None
    number, suffix = match.groups()
    base = 1024 if suffix.endswith("i") else 1000
    exponent = "KMGT".index(suffix[0].upper()) + 1
    return int(float(number) * base**exponent)
