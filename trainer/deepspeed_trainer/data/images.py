"""Read an image of any mode as a viewer would show it, and crop it."""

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
_ASPECT_RATIOS = (3 / 4, 4 / 3)


class BrokenFile(Exception):
    """An image, video or array file that can't be read."""

    def __init__(self, path: Path, cause: object) -> None:
        if isinstance(cause, UnidentifiedImageError):
            cause = "it is not an image"
        super().__init__(f"can't read {path}: {getattr(cause, 'strerror', None) or cause}")


def read_image(path: Path, channels: int = 3, draft: bool = False) -> Image.Image:
    """Read an image upright, in 8 bits, with any transparency composited on white.

    `draft` lets the decoder return a smaller image, which is enough to validate the file.
    """
    try:
        with Image.open(path) as file:
            if draft:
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
    except Exception as error:  # each format's decoder raises different exceptions
        raise BrokenFile(path, error) from error


def centre_crop(image: Image.Image, size: Size) -> Image.Image:
    return ImageOps.fit(image, size, _BICUBIC)


def random_crop(
    image: Image.Image, size: Size, min_area: float, rng: np.random.Generator
) -> Image.Image:
    """Crop at least `min_area` of the image, at an aspect ratio near `size`'s, and resize it."""
    for _ in range(10):
        area = image.width * image.height * rng.uniform(min_area, 1)
        ratio = size[0] / size[1] * math.exp(rng.uniform(*np.log(_ASPECT_RATIOS)))
        width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
        if width <= image.width and height <= image.height:
            left = rng.uniform(0, image.width - width)
            top = rng.uniform(0, image.height - height)
            return image.resize(size, _BICUBIC, (left, top, left + width, top + height))
    return centre_crop(image, size)
