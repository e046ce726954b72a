"""The settings of the `vlm` workload."""

from typing import Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import FilePath, Model, Text, one_of, refusal
from deepspeed_trainer.config.gpt import GptModel, Lora
from deepspeed_trainer.config.sizes import HEADS_DIVIDE, SizedModel
from deepspeed_trainer.config.workload import Pretrained, Split, WorkloadSettings

Part = Literal["vision", "connector", "qformer", "queries", "projection", "language"]

_ONE_MODEL = one_of("pretrained", "layers")
_ONE_SOURCE = one_of("path", "paths")


class Vision(SizedModel, Pretrained):
    """The vision encoder: a pretrained DINOv2, ViT, CLIP, SigLIP or BLIP-2, or a ViT by sizes."""

    cel = (_ONE_MODEL, *SizedModel.cel, HEADS_DIVIDE)

    image_size: int | None = Field(None, ge=1, le=8192)
    """The side that images are resized to. By default 224, or the one that the encoder needs."""
    patch: int = Field(16, ge=1, le=1024)
    """For one by sizes: the side of the square that makes a token."""
    train_positions: bool = False
    """Train its position embeddings, though the rest of it is frozen."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_MODEL, self.pretrained, self.layers)
        if self.pretrained and self.changed("patch"):
            raise refusal("can't be used with pretrained, which has its own", "patch")
        return self


class Connector(SizedModel, Pretrained):
    """What turns an image's features into the language model's tokens. pretrained and the sizes
    are a Q-Former's: that of a BLIP-2, or by default one as large as BERT-base."""

    cel = (*SizedModel.cel, HEADS_DIVIDE)

    type: Literal["mlp", "linear", "qformer"] = "mlp"
    """The first two make a token of each patch, and a Q-Former one of each of its queries."""
    queries: int = Field(32, ge=1, le=4096)
    """For a Q-Former that is not pretrained."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field in self.changed("pretrained", "layers", "queries"):
            if self.type != "qformer":
                raise refusal("needs the type qformer", field)
            if self.pretrained and field != "pretrained":
                raise refusal("can't be used with pretrained, which has its own", field)
        return self


class VlmData(Model):
    """Conversations about images and videos, as JSON or JSON Lines."""

    cel = (_ONE_SOURCE,)

    path: FilePath | None = None
    """A file, folder or glob, under the storage root or as a URL such as s3://bucket/data."""
    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several of them."""
    validation_path: FilePath | None = None
    """Data of the same kind, to validate on."""
    media_root: FilePath | None = None
    """Where the records' paths start. By default, at the folder of the file that has them."""
    sequence_length: int = Field(2048, ge=2, le=1 << 24)
    """Tokens in a sample, with its images'. A longer one is cut, but never inside an image."""
    frames: int = Field(32, ge=1, le=4096)
    """The most frames that are taken of a video, evenly spaced."""
    augment: list[Literal["crop", "flip"]] = Field(["crop", "flip"], max_length=2)
    """How images are varied in training."""
    chat_template: Text | None = Field(None, min_length=1, max_length=65536)
    """A Jinja chat template, in place of the tokenizer's own."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.paths)
        return self


class Vlm(WorkloadSettings):
    """A vision encoder, a connector and a Llama-, Mistral- or Qwen-style language model."""

    free_to_change = ("data.path", "data.validationPath", "data.mediaRoot", "tokenizer")

    vision: Vision
    connector: Connector = Connector()
    language: GptModel
    freeze: list[Part] = Field(["vision"], max_length=6)
    """The parts that are not trained. The connector is its qformer, queries and projection."""
    lora: Lora | None = None
    data: VlmData
    tokenizer: FilePath | None = None
    """A folder, or a model on the hub. By default the language model's, or else bytes."""

    def is_frozen(self, part: Part) -> bool:
        in_connector = part in ("qformer", "queries", "projection")
        return part in self.freeze or (in_connector and "connector" in self.freeze)

    def cannot_split(self, split: Split, ways: int) -> str | None:
        return (
            self.language.cannot_stage(ways)
            if split == "pipeline"
            else super().cannot_split(split, ways)
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        parts: list[Part] = ["vision", "projection", "language"]
        parts += ["qformer", "queries"] if self.connector.type == "qformer" else []
        if all(map(self.is_frozen, parts)) and not (self.lora or self.vision.train_positions):
            raise refusal("leaves nothing to train", "freeze")
        return self
