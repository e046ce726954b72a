"""The settings of the `gpt` workload."""

from typing import Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, FilePath, Model, Text

_HEADS_FIT = Cel(
    "self.hidden % (2 * self.heads) == 0",
    "must be a multiple of twice the heads, as rotary positions turn pairs of a head's values",
    "hidden",
)


class GptModel(Model):
    """The sizes of a Llama-style decoder, trained from random weights."""

    cel = (_HEADS_FIT,)

    layers: int = Field(ge=1, le=1024)
    """Transformer blocks."""
    hidden: int = Field(ge=2, le=65536)
    """The width of the model."""
    heads: int = Field(ge=1, le=1024)
    """Attention heads."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden % (2 * self.heads):
            raise _HEADS_FIT.broken()
        return self


class GptData(Model):
    """The text to learn."""

    path: FilePath
    """A text file, plain or gzipped. A relative path starts at the storage root."""
    sequence_length: int = Field(1024, ge=1, le=1 << 24)
    """Tokens in a sample."""


class GptSample(Model):
    """Text that the trained model writes into result.json."""

    prompt: Text = Field(min_length=1, max_length=1024)
    """The text that it continues."""
    tokens: int = Field(100, ge=1, le=4096)
    """How many tokens it adds."""


class Gpt(Model):
    """A causal language model."""

    model: GptModel
    data: GptData
    tokenizer: FilePath | None = None
    """A folder, or a model on the Hugging Face hub. Without one, each byte is a token."""
    sample: GptSample | None = None
