"""The registry entry of the `chunked` engine. This must not import torch."""

from collections.abc import Iterator

from deepspeed_trainer.config.train import Train
from deepspeed_trainer.engines.spec import Conflict, EngineSpec


def _conflicts(train: Train) -> Iterator[Conflict]:
    yield from train.chunks.conflicts(train.parallel, train.offload, train.optimizer)
    if train.compile:
        yield "compile", "can't be used with the chunked engine"


CHUNKED = EngineSpec(
    name="chunked",
    factory="deepspeed_trainer.engines.chunked.engine:ChunkedEngine",
    config_section="chunks",
    conflicts=_conflicts,
    manages_memory=True,
    uses_disk=lambda train: bool(train.chunks.path),
    profile_sections=("chunks",),
)
