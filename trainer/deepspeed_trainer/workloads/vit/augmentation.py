"""The standard ImageNet augmentations, in Pillow."""

import math
from collections.abc import Callable, Container
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from deepspeed_trainer.data.images import Size, centre_crop, random_crop, read_image

_MIN_CROP_AREA = 0.08
_JITTER = 0.4
_HUE_JITTER = 0.1

# Each takes a level from 0 to 1, and a sign.
_OPERATIONS: dict[str, Callable[[Image.Image, float, int], Image.Image]] = {
    "color": lambda image, level, sign: ImageEnhance.Color(image).enhance(1 + 0.9 * level * sign),
    "contrast": lambda image, level, sign: ImageEnhance.Contrast(image).enhance(
        1 + 0.9 * level * sign
    ),
    "sharpen": lambda image, level, sign: ImageEnhance.Sharpness(image).enhance(
        1 + 0.9 * level * sign
    ),
    "rotate": lambda image, level, sign: image.rotate(30 * level * sign),
    "shear": lambda image, level, sign: image.transform(
        image.size, Image.Transform.AFFINE, (1, 0.3 * level * sign, 0, 0, 1, 0)
    ),
    "posterize": lambda image, level, _: ImageOps.posterize(image, 8 - round(4 * level)),
    "solarize": lambda image, level, _: ImageOps.solarize(image, math.ceil(255 * (1 - level))),
    "autocontrast": lambda image, *_: ImageOps.autocontrast(image),
    "equalize": lambda image, *_: ImageOps.equalize(image),
    "invert": lambda image, *_: ImageOps.invert(image),
}
# AutoAugment's policy for ImageNet (Cubuk et al., 2019): pairs of an operation, its probability and
# its magnitude in ninths. Five of the pairs count twice.
_POLICY = 2 * [
    (("solarize", 0.6, 5), ("autocontrast", 0.6, 0)),
    (("equalize", 0.8, 0), ("equalize", 0.6, 0)),
    (("equalize", 0.4, 0), ("solarize", 0.2, 4)),
    (("invert", 0.6, 0), ("equalize", 1.0, 0)),
    (("color", 0.6, 4), ("contrast", 1.0, 8)),
] + [
    (("posterize", 0.4, 8), ("rotate", 0.6, 9)),
    (("posterize", 0.6, 7), ("posterize", 0.6, 6)),
    (("equalize", 0.4, 0), ("rotate", 0.8, 8)),
    (("solarize", 0.6, 3), ("equalize", 0.6, 0)),
    (("posterize", 0.8, 5), ("equalize", 1.0, 0)),
    (("rotate", 0.2, 3), ("solarize", 0.6, 8)),
    (("equalize", 0.6, 0), ("posterize", 0.4, 6)),
    (("rotate", 0.8, 8), ("color", 0.4, 0)),
    (("rotate", 0.4, 9), ("equalize", 0.6, 0)),
    (("equalize", 0.0, 0), ("equalize", 0.8, 0)),
    (("rotate", 0.8, 8), ("color", 1.0, 2)),
    (("color", 0.8, 8), ("solarize", 0.8, 7)),
    (("sharpen", 0.4, 7), ("invert", 0.6, 0)),
    (("shear", 0.6, 5), ("equalize", 1.0, 0)),
    (("color", 0.4, 0), ("equalize", 0.6, 0)),
]


def read_augmented(
    path: Path, channels: int, size: Size, augmentations: Container[str], seed: list[int]
) -> NDArray[np.uint8]:
    """Return an image file's pixels at `size`, with the channels last."""
    image = _augment(read_image(path, channels), size, augmentations, np.random.default_rng(seed))
    return np.atleast_3d(np.asarray(image))


def read_for_processor(
    path: Path, channels: int, size: Size, augmentations: Container[str], seed: list[int]
) -> Image.Image:
    """Return an augmented image, which keeps its own size unless it is cropped to `size`."""
    image = read_image(path, channels)
    size = size if "crop" in augmentations else image.size
    return _augment(image, size, augmentations, np.random.default_rng(seed))


def _augment(
    image: Image.Image, size: Size, augmentations: Container[str], rng: np.random.Generator
) -> Image.Image:
    """Resize the image to `size`, applying the named augmentations."""
    if "crop" in augmentations:
        image = random_crop(image, size, _MIN_CROP_AREA, rng)
    elif image.size != size:
        image = centre_crop(image, size)
    if "flip" in augmentations and rng.random() < 0.5:
        image = ImageOps.mirror(image)
    if "color" in augmentations:
        image = _color_jitter(image, rng)
    if "autoAugment" in augmentations:
        for name, probability, magnitude in _POLICY[rng.integers(len(_POLICY))]:
            if rng.random() < probability:
                image = _OPERATIONS[name](image, magnitude / 9, int(rng.choice([-1, 1])))
    return image


def _color_jitter(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Jitter brightness, contrast, saturation and hue, in a random order."""
    enhancers = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    for number in rng.permutation(4):
        if number < len(enhancers):
            image = enhancers[number](image).enhance(1 + rng.uniform(-_JITTER, _JITTER))
        elif image.mode == "RGB":
            shift = round(255 * rng.uniform(-_HUE_JITTER, _HUE_JITTER))
            hue, *others = image.convert("HSV").split()
            shifted = hue.point([(value + shift) % 256 for value in range(256)])
            image = Image.merge("HSV", [shifted, *others]).convert("RGB")
    return image
