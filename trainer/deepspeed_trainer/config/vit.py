"""The settings of the `vit` workload."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import FilePath, Model, nearest_divisors, one_of, refusal
from deepspeed_trainer.config.sizes import HEADS_DIVIDE, SizedModel
from deepspeed_trainer.config.workload import Split, WorkloadSettings

# Layers, width, heads and the feed-forward width, as in Megatron-DeepSpeed's ViT.
PRESETS = {
    "tiny": (6, 512, 8, 512),
    "base": (12, 768, 12, 3072),
    "large": (24, 1024, 16, 4096),
    "huge": (32, 1280, 16, 5120),
    "giant": (48, 1664, 16, 8192),
    "enormous": (56, 1792, 16, 15360),
    "1b": (20, 2052, 12, 8208),
    "2b": (10, 4096, 32, 11008),
    "3b": (24, 3072, 32, 12288),
    "4b": (48, 2568, 24, 10272),
    "6b": (32, 4096, 32, 16384),
    "8b": (32, 4608, 36, 18432),
    "13b": (40, 5120, 40, 20480),
    "22b": (48, 6144, 48, 24576),
    "112b": (56, 12928, 64, 51712),
}

Augmentation = Literal["crop", "flip", "color", "autoAugment"]
Side = Annotated[int, Field(ge=1, le=1 << 16)]

_ONE_MODEL = one_of("preset", "layers", "mit")
_ONE_SOURCE = one_of("path", "synthetic")
_SMALLEST_FOR_MIT = 32  # its last stage has a token for each square of this side


class VitModel(SizedModel):
    """A ViT, by preset or by sizes, or a Mix Transformer."""

    cel = (_ONE_MODEL, *SizedModel.cel, HEADS_DIVIDE)

    preset: str | None = Field(None, json_schema_extra={"enum": list(PRESETS)})
    """A size, by its usual name or by its weights."""
    mit: Literal["b0", "b1", "b2", "b3", "b4", "b5"] | None = None
    """SegFormer's Mix Transformer of this size, in place of a ViT. It takes 2D images."""
    feed_forward: int | None = Field(None, ge=1, le=1 << 18)
    """The width inside a block's feed-forward part. By default the preset's, or 4 times hidden."""
    patch: int = Field(16, ge=1, le=1024)
    """The side of the square or cube that makes a token."""
    pooling: Literal["classToken", "mean"] = "classToken"
    """What the head reads: a token of its own, or the mean of the patches."""
    positions: Literal["sinusoidal", "learned"] = "sinusoidal"
    """How a token knows its place."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Of hidden values."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        return PRESETS[self.preset][:3] if self.preset else super().sizes

    @property
    def inner_width(self) -> int:
        return self.feed_forward or (
            PRESETS[self.preset][3] if self.preset else 4 * (self.hidden or 0)
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_MODEL, self.preset, self.layers, self.mit)
        if self.preset is not None and self.preset not in PRESETS:
            raise refusal(f"must be one of {', '.join(PRESETS)}", "preset")
        if self.mit:
            for field in self.changed("feed_forward", "patch", "pooling", "positions"):
                raise refusal("can't be used with mit", field)
        return self


class Noise(Model):
    """Random values, for measuring speed. Each has a label of its own, so they can be learnt."""

    samples: int = Field(1_000_000, ge=1, le=1 << 40)
    """Samples in an epoch."""
    classes: int = Field(20, ge=2, le=1_000_000)
    """Classes that the model tells apart."""


class VitData(Model):
    """A folder with a folder for each class, or arrays."""

    cel = (_ONE_SOURCE,)

    path: FilePath | None = None
    """The folder, or a .npy or .npz file. `set.npz#name` is one of its arrays."""
    labels: FilePath | None = None
    """For arrays: the one of labels. By default, the only list in the same .npz file."""
    synthetic: Noise | None = None
    validation_path: FilePath | None = None
    """Data of the same kind, to validate on."""
    validation_labels: FilePath | None = None
    """Its labels, if it is an array."""
    size: list[Side] = Field([224, 224], min_length=2, max_length=3)
    """Height and width, or depth, height and width. Images are resized to it; arrays have it."""
    channels: int | None = Field(None, ge=1, le=65536)
    """By default 3, or 1 for a volume. Image files can be read as 1 or 3."""
    augment: list[Augmentation] | None = Field(None, max_length=4)
    """How images are varied in training. By default in all four ways, and arrays in none."""
    class_fraction: float = Field(1.0, gt=0, le=1)
    """The part of the classes to use, the first by name."""
    image_fraction: float = Field(1.0, gt=0, le=1)
    """The part of each class's samples to train on, the first by name."""
    broken: Literal["refuse", "skip"] = "refuse"
    """Whether a file that can't be read fails the job, or is left out with a warning."""

    @property
    def channel_count(self) -> int:
        return self.channels or (3 if len(self.size) == 2 else 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.synthetic)
        if self.synthetic:
            for field in self.changed("labels", "validation_path", "validation_labels", "augment"):
                raise refusal("can't be used with synthetic", field)
        return self


class Vit(WorkloadSettings):
    """A vision transformer that learns the classes of images or volumes."""

    free_to_change = ("data.path", "data.labels", "data.validation", "data.broken")

    model: VitModel
    data: VitData

    def cannot_split(self, split: Split, ways: int) -> str | None:
        if split != "sequence":
            return super().cannot_split(split, ways)
        if not (sizes := self.model.sizes):
            return "can't be used with vit.model.mit"
        if sizes[2] % ways:
            return (
                f"must divide the model's {sizes[2]} heads, as {nearest_divisors(sizes[2], ways)}"
            )
        return None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.mit and (len(self.data.size) > 2 or min(self.data.size) < _SMALLEST_FOR_MIT):
            raise refusal(f"for mit, must be two sides of {_SMALLEST_FOR_MIT} or more", "data.size")
        return self
