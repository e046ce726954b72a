"""What the settings of all workloads share."""

from typing import ClassVar, Literal

from pydantic import Field

from deepspeed_trainer.config.base import FilePath, Model, Text

Split = Literal["tensor", "sequence", "pipeline"]


class WorkloadSettings(Model):
    # Paths whose contents a resumed run compares, and settings that no step depends on.
    free_to_change: ClassVar[tuple[str, ...]] = ()

    def cannot_split(self, split: Split, ways: int) -> str | None:
        """Why that kind of parallelism won't work, as far as the settings tell."""
        return "can't be used with this workload"


class Pretrained(Model):
    pretrained: FilePath | None = None
    """A model's folder, or its name on the Hugging Face hub. HF_TOKEN is its token."""
    revision: Text | None = Field(None, min_length=1, max_length=256)
    """A branch, tag or commit on the hub. A run keeps to the commit that it began with."""


class Synthetic(Model):
    """Random tokens, for measuring speed."""

    samples: int = Field(1_000_000, ge=1, le=1 << 40)
    """Samples in an epoch."""
    vocabulary: int = Field(50304, ge=256, le=1 << 22)
    """Tokens that a model with no tokenizer has."""
