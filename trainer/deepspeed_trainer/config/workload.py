"""Settings that several workloads share."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, Location, Model, Text, field_error

Parallelism = Literal["tensor", "sequence", "pipeline"]


_ALL_SIZES = Cel(
    "has(self.layers) == has(self.hidden) && has(self.layers) == has(self.heads)",
    "layers, hidden and heads must be set together",
)
HEADS_DIVIDE = Cel(
    "!has(self.hidden) || !has(self.heads) || self.hidden % self.heads == 0",
    "must be a multiple of heads",
    "hidden",
)


class WorkloadSettings(Model):
    """The base class of each workload's settings."""

    # Prefixes of the fields that may change when a run resumes: paths, whose contents are compared
    # instead, and settings that do not affect training.
    changeable_on_resume: ClassVar[tuple[str, ...]] = ()

    @property
    def is_whole_model(self) -> bool:
        """Whether the job fine-tunes a transformers model in place of the workload's own."""
        return False

    def parallelism_error(self, split: Parallelism, degree: int) -> str | None:
        """Return an error message if the settings rule out this kind and size of parallelism."""
        return "can't be used with this workload"


class SizedModel(Model):
    """Explicit sizes of a transformer."""

    cel: ClassVar[tuple[Cel, ...]] = (_ALL_SIZES,)

    layers: int | None = Field(None, ge=1, le=1024)
    """Number of transformer blocks."""
    hidden: int | None = Field(None, ge=2, le=65536)
    """Hidden size."""
    heads: int | None = Field(None, ge=1, le=1024)
    """Number of attention heads."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        """The layers, hidden size and heads, if they are known without loading a model."""
        if self.layers and self.hidden and self.heads:
            return self.layers, self.hidden, self.heads
        return None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len({self.layers is None, self.hidden is None, self.heads is None}) > 1:
            raise _ALL_SIZES.error()
        if HEADS_DIVIDE in self.cel and self.hidden and self.heads and self.hidden % self.heads:
            lower = self.hidden // self.heads * self.heads
            nearest = " or ".join(str(n) for n in (lower, lower + self.heads) if n)
            raise field_error(f"{HEADS_DIVIDE.message}, such as {nearest}", "hidden")
        return self


class Pretrained(Model):
    """The source of a pretrained model."""

    pretrained: Location | None = None
    """Model folder, its URL, or a Hugging Face Hub ID. Set HF_TOKEN for private or gated models."""
    revision: Text | None = Field(None, min_length=1, max_length=256)
    """Branch, tag or commit on the Hub. A run stays pinned to the commit that it started with."""


class Synthetic(Model):
    """Random tokens, for benchmarking."""

    samples: int = Field(1_000_000, ge=1, le=1 << 40)
    """Number of samples per epoch."""
    vocabulary: int = Field(50304, ge=256, le=1 << 22)
    """Vocabulary size, if the model has no tokenizer."""
