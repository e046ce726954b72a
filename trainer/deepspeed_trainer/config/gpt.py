"""The settings of the `gpt` workload."""

from typing import Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import Cel, FilePath, Model, Text, one_of, refusal
from deepspeed_trainer.config.sizes import SizedModel
from deepspeed_trainer.config.workload import Pretrained, Split, Synthetic, WorkloadSettings

# Layers, width and heads, named for the weights in their blocks. These are the shapes that
# PatrickStar measured, but with heads of 128 where its own are too wide for fused attention.
PRESETS = {
    "42m": (6, 768, 12),
    "300m": (24, 1024, 16),
    "680m": (24, 1536, 16),
    "1b": (20, 2048, 16),
    "1.2b": (24, 2048, 32),
    "1.9b": (24, 2560, 40),
    "2b": (40, 2048, 16),
    "4b": (64, 2304, 16),
    "6b": (53, 3072, 16),
    "8b": (72, 3072, 16),
    "10b": (50, 4096, 16),
    "11b": (55, 4096, 16),
    "12b": (60, 4096, 16),
    "13b": (65, 4096, 16),
    "16b": (78, 4096, 16),
    "18b": (90, 4096, 16),
    "18b-wide": (40, 6144, 48),
    "20b": (25, 8192, 64),
    "39b": (48, 8192, 64),
    "40b": (50, 8192, 64),
    "50b": (62, 8192, 64),
    "60b": (75, 8192, 64),
    "68b": (66, 9216, 72),
    "76b": (60, 10240, 80),
    "175b": (96, 12288, 96),
    "220b": (120, 12288, 96),
    "250b": (137, 12288, 96),
    "412b": (128, 16384, 128),
    "454b": (90, 20480, 128),
}

_ONE_MODEL = one_of("pretrained", "preset", "layers")
_HEADS_FIT = Cel(
    "!has(self.hidden) || !has(self.heads) || self.hidden % (2 * self.heads) == 0",
    "must be a multiple of twice the heads, as rotary positions turn pairs of a head's values",
    "hidden",
)
_ONE_SOURCE = one_of("path", "paths", "synthetic")


class GptModel(SizedModel, Pretrained):
    """A pretrained model, or a Llama-style decoder with random weights, by preset or by sizes."""

    cel = (_ONE_MODEL, *SizedModel.cel, _HEADS_FIT)

    preset: str | None = Field(None, json_schema_extra={"enum": list(PRESETS)})
    """A size, by the weights in its blocks."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        return super().sizes or PRESETS.get(self.preset or "")

    def cannot_stage(self, stages: int) -> str | None:
        if self.sizes and stages > (layers := self.sizes[0] + 2):
            return f"must be at most {layers}: the model's blocks, its embedding and its head"
        return None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_MODEL, self.pretrained, self.preset, self.layers)
        if self.preset is not None and self.preset not in PRESETS:
            raise refusal(f"must be one of {', '.join(PRESETS)}", "preset")
        if self.hidden and self.heads and self.hidden % (2 * self.heads):
            raise _HEADS_FIT.broken()
        if self.revision and not self.pretrained:
            raise refusal("needs pretrained", "revision")
        return self


class Lora(Model):
    """Train a low-rank addition to some matrices, and leave the model's own weights as they are."""

    rank: int = Field(8, ge=1, le=4096)
    """The rank of each addition."""
    alpha: float = Field(16.0, gt=0)
    """An addition is scaled by alpha over rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Of an addition's input."""
    targets: list[Text] | None = Field(None, min_length=1, max_length=64)
    """The layers' last names, such as q_proj. By default, all linear layers but the output's."""


class GptData(Model):
    """Text or conversations, as text files, JSON Lines, JSON or Parquet."""

    cel = (_ONE_SOURCE,)

    path: FilePath | None = None
    """A file, folder or glob, under the storage root or as a URL such as s3://bucket/data."""
    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several of them."""
    synthetic: Synthetic | None = None
    validation_path: FilePath | None = None
    """Data of the same kind, to validate on."""
    sequence_length: int = Field(1024, ge=1, le=1 << 24)
    """Tokens in a sample. Text is packed to it, and a longer conversation is cut."""
    text_field: Text | None = Field(None, min_length=1, max_length=256)
    """Learn this field of each record as text. By default a conversation, or else `text`."""
    chat_template: Text | None = Field(None, min_length=1, max_length=65536)
    """A Jinja chat template, in place of the tokenizer's own."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.paths, self.synthetic)
        if self.synthetic and self.validation_path:
            raise refusal("can't be used with synthetic", "validationPath")
        return self


class GptSample(Model):
    """Text that the trained model writes into result.json."""

    prompt: Text = Field(min_length=1, max_length=1024)
    """The text that it continues, or answers if it learnt conversations."""
    tokens: int = Field(100, ge=1, le=4096)
    """The most tokens that it adds."""
    temperature: float = Field(0.7, ge=0)
    """With 0 it always takes the likeliest token."""


class Gpt(WorkloadSettings):
    """A causal language model."""

    free_to_change = ("data.path", "data.validationPath", "sample.", "tokenizer")

    model: GptModel
    lora: Lora | None = None
    data: GptData
    tokenizer: FilePath | None = None
    """A folder, or a model on the hub. By default the pretrained model's, or else bytes."""
    sample: GptSample | None = None

    def cannot_split(self, split: Split, ways: int) -> str | None:
        if split == "pipeline":
            return self.model.cannot_stage(ways)
        if split != "tensor":
            return super().cannot_split(split, ways)
        if self.lora:
            return "can't be used with gpt.lora"
        if (sizes := self.model.sizes) and sizes[2] % ways:
            return f"must divide the model's {sizes[2]} heads"
        return None
