"""Settings of the `gpt` workload's data."""

from typing import Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import FilePath, Model, Text, field_error, one_of
from deepspeed_trainer.config.workload import Synthetic

_ONE_SOURCE = one_of("path", "paths", "synthetic")


class GptData(Model):
    """Training data: text or conversations, as text files, JSON Lines, JSON or Parquet."""

    cel = (_ONE_SOURCE,)

    path: FilePath | None = None
    """File, folder or glob, relative to the storage root, or a URL such as s3://bucket/data."""
    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several files, folders, globs or URLs, instead of `path`."""
    synthetic: Synthetic | None = None
    validation_path: FilePath | None = None
    """Validation data, in the same format as the training data."""
    sequence_length: int = Field(1024, ge=1, le=1 << 24)
    """Tokens per sample. Text is packed to this length, and longer conversations are truncated."""
    text_field: Text | None = Field(None, min_length=1, max_length=256)
    """Record field to train on as plain text. By default, a record is read as a conversation, or
    else its `text` field is used."""
    chat_template: Text | None = Field(None, min_length=1, max_length=65536)
    """Jinja chat template that overrides the tokenizer's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.paths, self.synthetic)
        if self.synthetic and self.validation_path:
            raise field_error("can't be used with synthetic", "validationPath")
        return self
