"""ImageNet's usual augmentations, in Pillow."""

import math
from collections.abc import Callable, Container

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from deepspeed_trainer.data.images import Size, centre_crop, random_crop

_LEAST_AREA, _JITTER, _HUE_JITTER = 0.08, 0.4, 0.1

# Each takes a strength from 0 to 1, and a sign.
_OPERATIONS: dict[str, Callable[[Image.Image, float, int], Image.Image]] = {
    "color": lambda image, x, sign: ImageEnhance.Color(image).enhance(1 + 0.9 * x * sign),
    "contrast": lambda image, x, sign: ImageEnhance.Contrast(image).enhance(1 + 0.9 * x * sign),
    "sharpen": lambda image, x, sign: ImageEnhance.Sharpness(image).enhance(1 + 0.9 * x * sign),
    "rotate": lambda image, x, sign: image.rotate(30 * x * sign),
    "shear": lambda image, x, sign: image.transform(
        image.size, Image.Transform.AFFINE, (1, 0.3 * x * sign, 0, 0, 1, 0)
    ),
    "posterize": lambda image, x, _: ImageOps.posterize(image, 8 - round(4 * x)),
    "solarize": lambda image, x, _: ImageOps.solarize(image, math.ceil(255 * (1 - x))),
    "stretch": lambda image, *_: ImageOps.autocontrast(image),
    "equalize": lambda image, *_: ImageOps.equalize(image),
    "invert": lambda image, *_: ImageOps.invert(image),
}
# AutoAugment's policy for ImageNet (Cubuk et al., 2019): pairs of an operation, its probability and
# its strength in ninths. Five of the pairs count twice.
_POLICY = 2 * [
    (("solarize", 0.6, 5), ("stretch", 0.6, 0)),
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


def augmented(
    image: Image.Image, size: Size, ways: Container[str], chance: np.random.Generator
) -> Image.Image:
    image = (
        random_crop(image, size, _LEAST_AREA, chance)
        if "crop" in ways
        else centre_crop(image, size)
    )
    if "flip" in ways and chance.random() < 0.5:
        image = ImageOps.mirror(image)
    if "color" in ways:
        image = _jittered(image, chance)
    if "autoAugment" in ways:
        for name, probability, strength in _POLICY[chance.integers(len(_POLICY))]:
            if chance.random() < probability:
                image = _OPERATIONS[name](image, strength / 9, int(chance.choice([-1, 1])))
    return image


def _jittered(image: Image.Image, chance: np.random.Generator) -> Image.Image:
    """Brightness, contrast, saturation and hue, in any order."""
    enhancers = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    for number in chance.permutation(4):
        if number < len(enhancers):
            image = enhancers[number](image).enhance(1 + chance.uniform(-_JITTER, _JITTER))
        elif image.mode == "RGB":
            turn = round(255 * chance.uniform(-_HUE_JITTER, _HUE_JITTER))
            hue, *others = image.convert("HSV").split()
            turned = hue.point([(value + turn) % 256 for value in range(256)])
            image = Image.merge("HSV", [turned, *others]).convert("RGB")
    return image
