"""Settings of the `bert` workload."""

from typing import Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import (
    Cel,
    Encoding,
    FilePath,
    Location,
    Model,
    Name,
    field_error,
    one_of,
)
from deepspeed_trainer.config.workload import (
    HEADS_DIVIDE,
    Pretrained,
    SizedModel,
    Synthetic,
    WorkloadSettings,
)

# Layers, hidden size and heads, from Devlin et al. (2018) and Turc et al. (2019).
PRESETS = {"tiny": (2, 128, 2), "base": (12, 768, 12), "large": (24, 1024, 16)}
BERT_VOCABULARY = 30522

_ONE_MODEL = one_of("pretrained", "preset", "layers")
_ONE_SOURCE = one_of("path", "paths", "shards", "synthetic")
_VALIDATION_NEEDS_PATH = Cel(
    "!has(self.validationPath) || has(self.path) || has(self.paths)",
    "needs path or paths",
    "validationPath",
)


class BertModel(SizedModel, Pretrained):
    """The encoder: pretrained, or randomly initialized from a preset or explicit sizes."""

    cel = (_ONE_MODEL, *SizedModel.cel, HEADS_DIVIDE)

    preset: Literal["tiny", "base", "large"] | None = None
    """One of BERT's published sizes."""
    feed_forward: int | None = Field(None, ge=1, le=1 << 18)
    """Intermediate size of the feed-forward layers. Defaults to 4 times `hidden`."""
    norm: Literal["pre", "post", "rms"] = "pre"
    """Normalization in each block: pre-LayerNorm, post-LayerNorm or pre-RMSNorm."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Dropout probability for hidden states and attention."""
    max_positions: int = Field(512, ge=3, le=1 << 20)
    """Maximum sequence length that the model supports."""
    vocabulary: int | None = Field(None, ge=8, le=1 << 22)
    """Vocabulary size, rounded up to a multiple of 8. Defaults to the tokenizer's, or to 30,522
    with `data.shards`."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        return super().sizes or PRESETS.get(self.preset or "")

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        self.require_one(_ONE_MODEL, self.pretrained, self.preset, self.layers)
        if self.revision and not self.pretrained:
            raise field_error("needs pretrained", "revision")
        if self.pretrained:
            fields = self.changed("feed_forward", "norm", "dropout", "max_positions", "vocabulary")
            if fields:
                raise field_error("can't be used with pretrained, whose config sets it", fields[0])
        return self


class BertSynthetic(Synthetic):
    """Random tokens, for benchmarking."""

    vocabulary: int = Field(BERT_VOCABULARY, ge=256, le=1 << 22)
    """Vocabulary size, if the model has no tokenizer."""


class BertData(Model):
    """Training data: raw text, labelled texts, or pre-tokenized and pre-masked shards."""

    cel = (_ONE_SOURCE, _VALIDATION_NEEDS_PATH)

    path: FilePath | None = None
    """File, folder or glob, relative to the storage root, or a URL such as s3://bucket/data."""
    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several files, folders, globs or URLs, instead of `path`."""
    shards: FilePath | None = None
    """Folder or glob of HDF5 shards. Files with `test` in their names are used for validation."""
    synthetic: BertSynthetic | None = None
    validation_path: FilePath | None = None
    """Validation data, in the same format as `path`."""
    encoding: Encoding | None = None
    """Encoding of the text files, such as cp1251 or shift_jis. Defaults to UTF-8 or what a
    byte-order mark says, and to Windows-1252 for a table that is neither."""
    sequence_length: int = Field(128, ge=3, le=1 << 20)
    """Tokens per sample, including the two special tokens. Ignored with `shards`."""
    text_field: Name = "text"
    """Record field or table column that contains the text."""
    mask_rate: float = Field(0.15, gt=0, le=1)
    """Fraction of each sample's tokens to mask and predict. Ignored with `shards`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.paths, self.shards, self.synthetic)
        if self.validation_path and not (self.path or self.paths):
            raise _VALIDATION_NEEDS_PATH.error()
        return self


class Classify(Model):
    """Train for sequence classification instead of masked language modeling."""

    label_field: Name = "label"
    """Record field or table column that contains the label."""
    pair_field: Name | None = None
    """Field or column that contains the second text, for sentence-pair tasks."""


class Bert(WorkloadSettings):
    """A BERT-style encoder, for masked language modeling or sequence classification."""

    changeable_on_resume = (
        "data.path",
        "data.shards",
        "data.validationPath",
        "data.encoding",
        "tokenizer",
    )

    model: BertModel
    data: BertData
    tokenizer: Location | None = None
    """Tokenizer folder or Hugging Face Hub ID. Defaults to the pretrained model's tokenizer, or to
    BERT's for text data."""
    classify: Classify | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        data = self.data
        positions = self.model.max_positions
        if self.classify and (data.shards or data.synthetic):
            raise field_error("needs labelled texts in data.path or data.paths", "classify")
        if not self.model.pretrained and data.sequence_length > positions:
            raise field_error(
                f"must be at most model.maxPositions, {positions}", "data.sequenceLength"
            )
        return self
