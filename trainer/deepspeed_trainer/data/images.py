"""Reading an image as it is shown, whatever its mode, and varying it for training."""

import math
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
Size = tuple[int, int]  # width and height

_BICUBIC = Image.Resampling.BICUBIC
_SHAPES = (3 / 4, 4 / 3)


class BrokenFile(Exception):
    def __init__(self, path: Path, cause: object) -> None:
        if isinstance(cause, UnidentifiedImageError):
            cause = "it is no image"
        super().__init__(f"can't read {path}: {getattr(cause, 'strerror', None) or cause}")


def read_image(path: Path, channels: int = 3, quickly: bool = False) -> Image.Image:
    """Upright, in 8 bits, and with anything transparent on white. `quickly` may make it smaller."""
    try:
        with Image.open(path) as file:
            if quickly:
                file.draft(None, (1, 1))
            image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # converting would clip 16 bits, not scale them
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("its values are floats, which have no known range. Save it as .npy")
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("L" if channels == 1 else "RGB")
    except Exception as error:  # each format's decoder has its own
        raise BrokenFile(path, error) from error


def centre_crop(image: Image.Image, size: Size) -> Image.Image:
    return ImageOps.fit(image, size, _BICUBIC)


def random_crop(
    image: Image.Image, size: Size, least: float, chance: np.random.Generator
) -> Image.Image:
    """Of at least that part of its area, and of a shape near that of `size`."""
    for _ in range(10):
        area = image.width * image.height * chance.uniform(least, 1)
        shape = size[0] / size[1] * math.exp(chance.uniform(*np.log(_SHAPES)))
        width, height = math.sqrt(area * shape), math.sqrt(area / shape)
        if width <= image.width and height <= image.height:
            left, top = (
                chance.uniform(0, image.width - width),
                chance.uniform(0, image.height - height),
            )
            return image.resize(size, _BICUBIC, (left, top, left + width, top + height))
    return centre_crop(image, size)
