"""Settings of the `vit` workload."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from deepspeed_trainer.config.base import (
    FilePath,
    Model,
    Name,
    field_error,
    nearest_divisors,
    one_of,
)
from deepspeed_trainer.config.workload import (
    HEADS_DIVIDE,
    Parallelism,
    Pretrained,
    SizedModel,
    WorkloadSettings,
)

# Layers, hidden size, heads and feed-forward size, as in Megatron-DeepSpeed's ViT.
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

_ONE_MODEL = one_of("preset", "layers", "mit", "pretrained")
_ONE_SOURCE = one_of("path", "synthetic")
_MIT_MIN_SIDE = 32  # the stride of its last stage


class VitModel(SizedModel, Pretrained):
    """The model: a ViT from a preset or explicit sizes, a Mix Transformer, or any pretrained image
    classifier of transformers."""

    cel = (_ONE_MODEL, *SizedModel.cel, HEADS_DIVIDE)

    preset: str | None = Field(None, json_schema_extra={"enum": list(PRESETS)})
    """Model size, by its usual name or its number of parameters."""
    mit: Literal["b0", "b1", "b2", "b3", "b4", "b5"] | None = None
    """Use SegFormer's Mix Transformer of this size instead of a ViT. Only for 2D images."""
    feed_forward: int | None = Field(None, ge=1, le=1 << 18)
    """Intermediate size of the feed-forward layers. Defaults to the preset's, or 4 times
    `hidden`."""
    patch: int = Field(16, ge=1, le=1024)
    """Patch size: the side of the square or cube that becomes one token."""
    pooling: Literal["classToken", "mean"] = "classToken"
    """Input of the classification head: the class token, or the mean of the patch tokens."""
    positions: Literal["sinusoidal", "learned"] = "sinusoidal"
    """Type of position embeddings."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout probability for hidden states."""
    image_size: Side | None = None
    """Side length of a pretrained model's inputs. Defaults to that of its image processor."""
    freeze: list[Name] | None = Field(None, max_length=256)
    """Modules of a pretrained model that are not trained, such as vit.embeddings. Names can have
    the wildcards of a shell."""

    @property
    def sizes(self) -> tuple[int, int, int] | None:
        return PRESETS[self.preset][:3] if self.preset else super().sizes

    @property
    def intermediate_size(self) -> int:
        """The intermediate size of the feed-forward layers."""
        if self.feed_forward:
            return self.feed_forward
        return PRESETS[self.preset][3] if self.preset else 4 * (self.hidden or 0)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_MODEL, self.preset, self.layers, self.mit, self.pretrained)
        if self.preset is not None and self.preset not in PRESETS:
            raise field_error(f"must be one of {', '.join(PRESETS)}", "preset")
        of_vit = ("feed_forward", "patch", "pooling", "positions")
        if self.mit and (fields := self.changed(*of_vit)):
            raise field_error("can't be used with mit", fields[0])
        if self.pretrained and (fields := self.changed(*of_vit, "dropout")):
            raise field_error("can't be used with pretrained, whose config sets it", fields[0])
        if not self.pretrained and (fields := self.changed("revision", "image_size", "freeze")):
            raise field_error("needs pretrained", fields[0])
        return self


class VitSynthetic(Model):
    """Random inputs, for benchmarking. Each has a fixed label, so the model can memorize them."""

    samples: int = Field(1_000_000, ge=1, le=1 << 40)
    """Number of samples per epoch."""
    classes: int = Field(20, ge=2, le=1_000_000)
    """Number of classes."""


class VitData(Model):
    """Training data: an image folder with one subfolder per class, or NumPy arrays."""

    cel = (_ONE_SOURCE,)

    path: FilePath | None = None
    """Image folder, or a .npy or .npz file, relative to the storage root or as a URL.
    `set.npz#name` selects one array."""
    labels: FilePath | None = None
    """Array of labels, for array data. Defaults to the only 1D array in the same .npz file."""
    synthetic: VitSynthetic | None = None
    validation_path: FilePath | None = None
    """Validation data, in the same format as the training data."""
    validation_labels: FilePath | None = None
    """Array of labels for `validationPath`, for array data."""
    size: list[Side] = Field([224, 224], min_length=2, max_length=3)
    """Input size: height and width, or depth, height and width. Images are resized to it, and
    arrays must match it."""
    channels: int | None = Field(None, ge=1, le=65536)
    """Number of input channels. Defaults to 3, or to 1 for volumes. Image files support 1 or 3."""
    augment: list[Augmentation] | None = Field(None, max_length=4)
    """Training augmentations. Defaults to all four for images, and none for arrays."""
    class_fraction: float = Field(1.0, gt=0, le=1)
    """Fraction of the classes to use, taking the first by name."""
    image_fraction: float = Field(1.0, gt=0, le=1)
    """Fraction of each class's samples to train on, taking the first by name."""
    broken: Literal["refuse", "skip"] = "refuse"
    """How to handle an unreadable file: `refuse` fails the job, and `skip` omits it with a
    warning."""

    @property
    def channel_count(self) -> int:
        return self.channels or (3 if len(self.size) == 2 else 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.require_one(_ONE_SOURCE, self.path, self.synthetic)
        fields = self.changed("labels", "validation_path", "validation_labels", "augment")
        if self.synthetic and fields:
            raise field_error("can't be used with synthetic", fields[0])
        return self


class Vit(WorkloadSettings):
    """A vision transformer that classifies images or volumes."""

    changeable_on_resume = ("data.path", "data.labels", "data.validation", "data.broken")

    model: VitModel
    data: VitData

    @property
    def is_whole_model(self) -> bool:
        return bool(self.model.pretrained)

    def parallelism_error(self, split: Parallelism, degree: int) -> str | None:
        if split != "sequence":
            return super().parallelism_error(split, degree)
        if not self.model.sizes:
            return f"can't be used with vit.model.{'mit' if self.model.mit else 'pretrained'}"
        _, _, heads = self.model.sizes
        if heads % degree:
            return f"must divide the model's {heads} heads, as {nearest_divisors(heads, degree)}"
        return None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.model.mit and (len(self.data.size) > 2 or min(self.data.size) < _MIT_MIN_SIDE):
            raise field_error(f"for mit, must be two sides of {_MIT_MIN_SIDE} or more", "data.size")
        if self.model.pretrained:
            if fields := self.data.changed("size", "channels"):
                problem = "can't be used with model.pretrained. To resize, set model.imageSize"
                raise field_error(problem, f"data.{fields[0]}")
            if fields := self.data.changed("labels", "validation_labels"):
                problem = "is for arrays, and model.pretrained needs image files"
                raise field_error(problem, f"data.{fields[0]}")
        return self
