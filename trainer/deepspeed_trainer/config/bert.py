"""The settings of the `bert` workload."""

from typing import Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, FilePath, Model, Name, one_of, refusal
from deepspeed_trainer.config.sizes import HEADS_DIVIDE, SizedModel
from deepspeed_trainer.config.workload import Pretrained, Synthetic, WorkloadSettings

# Layers, width and heads, from Devlin et al. (2018) and Turc et al. (2019).
PRESETS = {"tiny": (2, 128, 2), "base": (12, 768, 12), "large": (24, 1024, 16)}
BERT_VOCABULARY = 30522

_ONE_MODEL = one_of("pretrained", "preset", "layers")
_ONE_SOURCE = one_of("path", "paths", "shards", "synthetic")
_OWN_VALIDATION = Cel(
    "!has(self.validationPath) || has(self.path) || has(self.paths)",
    "needs path or paths",
    "validationPath",
)


class BertModel(SizedModel, Pretrained):
    """A pretrained encoder, or one with random weights, by preset or by sizes."""

    cel = (_ONE_MODEL, *SizedModel.cel, HEADS_DIVIDE)

    preset: Literal["tiny", "base", "large"] | None = None
    """One of BERT's published sizes."""
    feed_forward: int | None = Field(None, ge=1, le=1 << 18)
    """The width inside a block's feed-forward part. By default, four times hidden."""
    norm: Literal["pre", "post", "rms"] = "pre"
    """LayerNorm before or after each part of a block, or RMSNorm before it."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """Of hidden values and of attention."""
    max_positions: int = Field(512, ge=3, le=1 << 20)
    """The longest sample that the model can ever take."""
    vocabulary: int | None = Field(None, ge=8, le=1 << 22)
    """Its tokens, rounded up to 8. By default the tokenizer's, or for shards 30,522."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        return super().sizes or PRESETS.get(self.preset or "")

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        self.require_one(_ONE_MODEL, self.pretrained, self.preset, self.layers)
        if self.revision and not self.pretrained:
            raise refusal("needs pretrained", "revision")
        if self.pretrained:
            for field in self.changed(
                "feed_forward", "norm", "dropout", "max_positions", "vocabulary"
            ):
                raise refusal("can't be used with pretrained, which has its own", field)
        return self


class BertSynthetic(Synthetic):
    """Random tokens, for measuring speed."""

    vocabulary: int = Field(BERT_VOCABULARY, ge=256, le=1 << 22)
    """Tokens that a model with no tokenizer has."""


class BertData(Model):
    """Text, labelled texts, or shards that are tokenized and masked already."""

    cel = (_ONE_SOURCE, _OWN_VALIDATION)

    path: FilePath | None = None
    """A file, folder or glob, under the storage root or as a URL such as s3://bucket/data."""
    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several of them."""
    shards: FilePath | None = None
    """A folder or glob of HDF5 files. Those with `test` in their names are to validate on."""
    synthetic: BertSynthetic | None = None
    validation_path: FilePath | None = None
    """Data of the same kind as path, to validate on."""
    sequence_length: int = Field(128, ge=3, le=1 << 20)
    """Tokens in a sample, with its first and last. Shards have their own."""
    text_field: Name = "text"
    """The field of a record, or the column of a table, that holds its text."""
    mask_rate: float = Field(0.15, gt=0, le=1)
    """The part of a sample's tokens to predict. Shards have their own."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.paths, self.shards, self.synthetic)
        if self.validation_path and not (self.path or self.paths):
            raise _OWN_VALIDATION.broken()
        return self


class Classify(Model):
    """Learn each text's label, in place of its masked tokens."""

    label_field: Name = "label"
    """The field or column that holds the label."""
    pair_field: Name | None = None
    """The one that holds a second text, where pairs are labelled."""


class Bert(WorkloadSettings):
    """An encoder that learns masked tokens, or the labels of texts."""

    free_to_change = ("data.path", "data.shards", "data.validationPath", "tokenizer")

    model: BertModel
    data: BertData
    tokenizer: FilePath | None = None
    """A folder, or a model on the hub. By default the pretrained model's, or for text BERT's."""
    classify: Classify | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        data, positions = self.data, self.model.max_positions
        if self.classify and (data.shards or data.synthetic):
            raise refusal("needs labelled texts in data.path or data.paths", "classify")
        if not self.model.pretrained and data.sequence_length > positions:
            raise refusal(f"must be at most model.maxPositions, {positions}", "data.sequenceLength")
        return self
