"""From image and video files to pixels."""

from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from deepspeed_trainer.data.images import BrokenFile, random_crop, read_image
from deepspeed_trainer.workloads.vlm.network import Design

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg")
_LEAST_AREA = 0.5


class Medium(NamedTuple):
    path: str
    frames: list[int] | None  # of a video: those to take

    @property
    def images(self) -> int:
        return 1 if self.frames is None else len(self.frames)


def examine(path: Path, is_video: bool, most_frames: int) -> Medium:
    """It is read through, so that a broken one shows before training."""
    if not is_video:
        read_image(path, quickly=True)
        return Medium(str(path), None)
    if not (total := sum(1 for _ in _frames(path))):
        raise BrokenFile(path, "it has no frames")
    count = min(total, most_frames)
    return Medium(str(path), [number * total // count for number in range(count)])


def pixels_of(
    medium: Medium, design: Design, ways: Container[str] = (), seed: Any = 0
) -> Iterator[NDArray[np.float32]]:
    size = design.image_size, design.image_size
    for image in _images(medium):
        chance = np.random.default_rng(seed)  # the same for all frames
        if "crop" in ways:
            image = random_crop(image, size, _LEAST_AREA, chance)
        if "flip" in ways and chance.random() < 0.5:
            image = ImageOps.mirror(image)
        values = np.asarray(image.resize(size, Image.Resampling.BICUBIC)) / 255
        yield ((values - design.mean) / design.deviation).astype(np.float32).transpose(2, 0, 1)


def _images(medium: Medium) -> Iterator[Image.Image]:
    if medium.frames is None:
        yield read_image(Path(medium.path))
        return
    for number, frame in zip(
        range(medium.frames[-1] + 1), _frames(Path(medium.path)), strict=False
    ):
        if number in medium.frames:
            yield frame.to_image().rotate(frame.rotation, expand=True)


def _frames(path: Path) -> Iterator[Any]:
    import av

    try:
        # A file object, and no protocol: a name can't make FFmpeg fetch anything, nor a playlist.
        with (
            path.open("rb") as file,
            av.open(file, options={"protocol_whitelist": "none"}) as video,
        ):
            if not video.streams.video:
                raise BrokenFile(path, "it has no video in it")
            yield from video.decode(video=0)
    except (av.FFmpegError, OSError) as error:
        raise BrokenFile(path, error) from error
