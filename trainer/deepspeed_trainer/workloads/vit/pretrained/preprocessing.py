"""A pretrained model's own preprocessing, at its own size or another."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image

from deepspeed_trainer.contracts import Tensors
from deepspeed_trainer.data.images import Size
from deepspeed_trainer.data.sources import bad_data, bad_spec
from deepspeed_trainer.workloads.common.processors import load_image_processor

FIELD = "vit.model.pretrained"
SIZE_FIELD = "vit.model.imageSize"
_USUAL_SIZE = (224, 224)


@dataclass(frozen=True)
class Preprocessing:
    """Turns images into a model's inputs, with the Pillow version of its image processor."""

    processor: Any
    channels: int

    @staticmethod
    def load(folder: Path, config: Any, **changes: Any) -> "Preprocessing":
        try:
            processor = load_image_processor(folder, **changes)
        except Exception as error:  # transformers raises many types
            cause = str(error).strip().splitlines()[0]
            raise bad_data(FIELD, f"can't load the image processor in {folder}: {cause}") from error
        return Preprocessing(processor, getattr(config, "num_channels", 3))

    def __call__(self, images: Sequence[Image.Image]) -> Tensors:
        return dict(self.processor(images=list(images), return_tensors="pt"))

    @cached_property
    def example(self) -> Tensors:
        """The inputs of one image. Raises JobError unless all images get their shapes."""
        mode = "L" if self.channels == 1 else "RGB"
        wide, tall = (self([Image.new(mode, size)]) for size in ((96, 64), (48, 80)))
        if any(wide[name].shape != tall[name].shape for name in wide):
            problem = "its image processor gives images different sizes, so they can't be batched"
            raise bad_data(FIELD, f"{problem}. Give it a fixed size in preprocessor_config.json")
        return wide

    @property
    def size(self) -> Size:
        """The size of the images that the model sees, or the usual one if it takes patches."""
        pixels = self.example.get("pixel_values")
        if pixels is None or pixels.ndim < 4:
            return _USUAL_SIZE
        return pixels.shape[3], pixels.shape[2]

    def resized(self, folder: Path, config: Any, side: int) -> "Preprocessing":
        """Scale the processor's sizes alike, so that it crops the same part of an image."""
        settings, scale = self.processor.to_dict(), side / self.size[0]
        changes = {
            name: {key: round(length * scale) for key, length in lengths.items() if length}
            for name in ("size", "crop_size")
            if (lengths := settings.get(name))
        }
        result = Preprocessing.load(folder, config, **changes)
        if result.size != (side, side):
            raise bad_spec(SIZE_FIELD, "this model's image processor can't be set to that size")
        return result
