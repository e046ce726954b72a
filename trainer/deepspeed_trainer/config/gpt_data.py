"""Settings of the `gpt` workload's data."""

from typing import Any, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import (
    Cel,
    Encoding,
    FilePath,
    Model,
    Name,
    Text,
    field_error,
    one_of,
)
from deepspeed_trainer.config.workload import Synthetic

_ONE_SOURCE = one_of("path", "paths", "dataset", "mix", "synthetic")
_ONE_LOCATION = one_of("path", "dataset")
_ONE_VALIDATION = Cel(
    "!has(self.validationSplit) || !has(self.validationPath)",
    "can't be used with validationPath",
    "validationSplit",
)


class DataSource(Model):
    """Where data is, and how to read it."""

    path: FilePath | None = None
    """File, folder or glob, relative to the storage root, or a URL such as s3://bucket/data."""
    dataset: str | None = Field(None, pattern=r"^[\w.-]+/[\w.-]+$", max_length=256)
    """Dataset on the Hugging Face Hub, as org/name, instead of `path`."""
    subset: Name | None = None
    """Configuration of the Hub dataset, if it has several."""
    revision: Name | None = None
    """Branch, tag or commit of the Hub dataset. A run stays on the commit that it started with."""
    split: Name | None = None
    """Split of the Hub dataset, or of a folder saved by `save_to_disk`. Defaults to train."""
    text_field: Name | None = None
    """Record field to train on as plain text. By default, a record is read as a conversation, or
    else its `text` field is used, or else its `prompt` and `completion`."""
    encoding: Encoding | None = None
    """Encoding of the data files, such as cp1251 or shift_jis. Defaults to UTF-8 or what a
    byte-order mark says."""

    @model_validator(mode="after")
    def _check_dataset(self) -> Self:
        if not self.dataset and (fields := self.changed("subset", "revision")):
            raise field_error("needs dataset", fields[0])
        return self


class MixSource(DataSource):
    """One source of a mix. `textField` and `encoding` default to those of `data`."""

    cel = (_ONE_LOCATION,)

    weight: float = Field(1.0, ge=1e-6, le=1e6)
    """This source's share of each step's samples, relative to the other weights."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_LOCATION, self.path, self.dataset)
        return self


class GptData(DataSource):
    """Training data: text or conversations, as text files, JSON Lines, JSON, Parquet, Arrow, CSV
    or a Hub dataset."""

    cel = (_ONE_SOURCE, _ONE_VALIDATION)

    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several files, folders, globs or URLs, instead of `path`."""
    mix: list[MixSource] | None = Field(None, min_length=1, max_length=64)
    """Several sources with weights, instead of `path`. An epoch lasts until every sample has been
    seen, so sources that run out earlier are repeated."""
    synthetic: Synthetic | None = None
    validation_path: FilePath | None = None
    """Validation data, in the same format as the training data."""
    validation_split: Name | None = None
    """Split of `dataset`, or of the saved dataset in `path`, to validate on."""
    sequence_length: int = Field(1024, ge=1, le=1 << 24)
    """Tokens per sample. Text is packed to this length, and longer conversations are truncated."""
    chat_template: Text | None = Field(None, min_length=1, max_length=65536)
    """Jinja chat template that overrides the tokenizer's."""
    template_arguments: dict[str, Any] = Field(default_factory=dict)
    """Variables for the chat template, such as enable_thinking. A record's `chat_template_kwargs`
    override them."""
    allow_dropped: bool = False
    """Whether to train on what is left, with a warning, if part of a record would not reach the
    model, such as tool calls that the chat template drops. By default that fails the job."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        sources = self.path, self.paths, self.dataset, self.mix, self.synthetic
        self.require_one(_ONE_SOURCE, *sources)
        if self.synthetic and self.validation_path:
            raise field_error("can't be used with synthetic", "validationPath")
        if self.validation_split and self.validation_path:
            raise _ONE_VALIDATION.error()
        if (self.mix or self.synthetic) and (fields := self.changed("split", "validation_split")):
            raise field_error("needs dataset, path or paths", fields[0])
        return self
