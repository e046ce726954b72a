"""Settings of the `vlm` workload."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import (
    Cel,
    Encoding,
    FilePath,
    Location,
    Model,
    Text,
    field_error,
    one_of,
)
from deepspeed_trainer.config.gpt import GptModel, Lora
from deepspeed_trainer.config.workload import (
    HEADS_DIVIDE,
    Parallelism,
    Pretrained,
    SizedModel,
    WorkloadSettings,
)

Part = Literal["vision", "connector", "qformer", "queries", "projection", "language"]

_ONE_MODEL = one_of("pretrained", "layers")
_ONE_SOURCE = one_of("path", "paths")
_WHOLE_OR_PARTS = Cel(
    "has(self.vision) == has(self.language) && has(self.vision) != has(self.pretrained)",
    "give either pretrained, or both vision and language",
)


class Vision(SizedModel, Pretrained):
    """The vision encoder: a pretrained DINOv2, ViT, CLIP, SigLIP or BLIP-2, or a new ViT."""

    cel = (_ONE_MODEL, *SizedModel.cel, HEADS_DIVIDE)

    image_size: int | None = Field(None, ge=1, le=8192)
    """Side length that images are resized to. Defaults to 224, or to what the encoder requires."""
    patch: int = Field(16, ge=1, le=1024)
    """Patch size, for an encoder that is not pretrained."""
    train_positions: bool = False
    """Whether to train the position embeddings even if the encoder is frozen."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_MODEL, self.pretrained, self.layers)
        if self.pretrained and self.changed("patch"):
            raise field_error("can't be used with pretrained, whose config sets it", "patch")
        return self


class Connector(SizedModel, Pretrained):
    """The module that maps image features to input tokens of the language model.

    `pretrained` (a BLIP-2 model) and the sizes apply to a Q-Former, which defaults to the size of
    BERT-base.
    """

    cel = (*SizedModel.cel, HEADS_DIVIDE)

    type: Literal["mlp", "linear", "qformer"] = "mlp"
    """Connector type. mlp and linear produce one token per patch, and qformer one per query."""
    queries: int = Field(32, ge=1, le=4096)
    """Number of query tokens, for a Q-Former that is not pretrained."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for field in self.changed("pretrained", "layers", "queries"):
            if self.type != "qformer":
                raise field_error("needs the type qformer", field)
            if self.pretrained and field != "pretrained":
                raise field_error("can't be used with pretrained, whose config sets it", field)
        return self


class VlmData(Model):
    """Training data: conversations about images and videos, as JSON or JSON Lines."""

    cel = (_ONE_SOURCE,)

    path: FilePath | None = None
    """File, folder or glob, relative to the storage root, or a URL such as s3://bucket/data."""
    paths: list[FilePath] | None = Field(None, min_length=1, max_length=256)
    """Several files, folders, globs or URLs, instead of `path`."""
    validation_path: FilePath | None = None
    """Validation data, in the same format as the training data."""
    encoding: Encoding | None = None
    """Encoding of the data files, such as cp1251 or shift_jis. Defaults to UTF-8 or what a
    byte-order mark says."""
    media_root: FilePath | None = None
    """Folder or URL that the records' media paths are relative to. Defaults to the data file's
    folder, or to the storage root if that file is at a URL."""
    sequence_length: int = Field(2048, ge=2, le=1 << 24)
    """Maximum tokens per sample, including image tokens. Longer samples are truncated, but never
    inside an image."""
    frames: int = Field(32, ge=1, le=4096)
    """Maximum number of frames to sample from a video, evenly spaced."""
    augment: list[Literal["crop", "flip"]] = Field(["crop", "flip"], max_length=2)
    """Training augmentations. `vlm.pretrained` has none."""
    chat_template: Text | None = Field(None, min_length=1, max_length=65536)
    """Jinja chat template that overrides the tokenizer's."""
    allow_dropped: bool = False
    """Whether to train on what is left, with a warning, if part of a record would not reach the
    model, such as tool calls that the chat template drops. By default that fails the job."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.paths)
        return self


class Vlm(WorkloadSettings, Pretrained):
    """A whole pretrained Qwen-VL, Gemma or SmolVLM model, or else a vision encoder, a connector and
    a Llama-, Mistral- or Qwen-style language model."""

    cel = (_WHOLE_OR_PARTS,)

    changeable_on_resume = (
        "data.path",
        "data.validationPath",
        "data.mediaRoot",
        "data.encoding",
        "tokenizer",
    )

    image_processor: dict[str, Any] | None = None
    """Settings that override those of the image processor of `pretrained`, by their names in
    transformers, such as do_image_splitting."""
    vision: Vision | None = None
    connector: Connector = Connector()
    language: GptModel | None = None
    freeze: list[Part] = Field(["vision"], max_length=6)
    """Parts of the model to freeze. `connector` covers `qformer`, `queries` and `projection`."""
    lora: Lora | None = None
    data: VlmData
    tokenizer: Location | None = None
    """Tokenizer folder or Hugging Face Hub ID. Defaults to the language model's tokenizer, or else
    a byte-level one."""

    @property
    def is_whole_model(self) -> bool:
        return bool(self.pretrained)

    @property
    def language_model(self) -> GptModel:
        """The source or the size of the model that has the language model."""
        return self.language or GptModel(pretrained=self.pretrained, revision=self.revision)

    def is_frozen(self, part: Part) -> bool:
        in_connector = part in ("qformer", "queries", "projection")
        return part in self.freeze or (in_connector and "connector" in self.freeze)

    def parallelism_error(self, split: Parallelism, degree: int) -> str | None:
        if not self.language:
            return "can't be used with vlm.pretrained"
        if split == "pipeline":
            return self.language.pipeline_error(degree)
        return super().parallelism_error(split, degree)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not bool(self.vision) == bool(self.language) != bool(self.pretrained):
            raise _WHOLE_OR_PARTS.error()
        if self.pretrained:
            self._check_whole_model()
        elif fields := self.changed("revision", "image_processor"):
            raise field_error("needs pretrained", fields[0])
        parts: list[Part] = ["vision", "projection", "language"]
        if self.connector.type == "qformer":
            parts += ["qformer", "queries"]
        trains_positions = self.vision and self.vision.train_positions
        if all(map(self.is_frozen, parts)) and not (self.lora or trains_positions):
            raise field_error("leaves nothing to train", "freeze")
        return self

    def _check_whole_model(self) -> None:
        if "augment" not in self.data.model_fields_set:
            self.__dict__["data"] = self.data.model_copy(update={"augment": []})
        unused = self.changed("connector", "tokenizer")
        unused += [f"data.{name}" for name in self.data.changed("frames")]
        unused += ["data.augment"] if self.data.augment else []
        if unused:
            raise field_error("can't be used with pretrained", unused[0])
        if not set(self.freeze) <= {"vision", "connector", "language"}:
            raise field_error("with pretrained, can have vision, connector and language", "freeze")
