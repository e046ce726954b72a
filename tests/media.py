"""A tiny vision-language job, with records of every kind."""

import json

import av
import numpy as np
from PIL import Image

from deepspeed_operator.controller.children.strategic_merge import merge

COLOURS = ("red", "green", "blue")
TINY = {
    "vision": {"layers": 1, "hidden": 16, "heads": 2, "imageSize": 8, "patch": 4},
    "language": {"layers": 3, "hidden": 16, "heads": 2},
    "data": {"path": "media/records.json", "frames": 3},
}
QFORMER = {"type": "qformer", "layers": 1, "hidden": 8, "heads": 2, "queries": 3}


def turns(*texts):
    return [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]


RECORDS = [
    *(
        {"image": f"{c}.png", "instruction": "<Img><ImageHere></Img>?", "output": c}
        for c in COLOURS
    ),
    {
        "id": 7,
        "image": ["blue.png", "red.png"],
        "conversations": turns("<image>\n?", "b", "<image>", "r"),
    },
    {
        "video": "fading.mp4",
        "instruction": ["<ImageHere>?", "And?"],
        "output": ["It fades.", "No."],
    },
    {"conversations": turns("Hello", "Hello to you too")},
    {
        "image": "red.png",
        "video": "fading.mp4",
        "conversations": turns("<video> or <image>", "both"),
    },
]


def vlm(**changes):
    """Return the settings of a tiny `vlm` job, with `changes` merged in."""
    return merge(TINY, changes)


def write_media(storage, records=RECORDS):
    """Write the records, three solid-colour images and a fading video to `storage`/media."""
    folder = storage / "media"
    folder.mkdir(exist_ok=True)
    for colour in COLOURS:
        Image.new("RGB", (20, 12), colour).save(folder / f"{colour}.png")
    with av.open(folder / "fading.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 5, width=16, height=16)
        for number in range(9):
            grey = np.full((16, 16, 3), 240 - 25 * number, np.uint8)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(grey)))
        video.mux(stream.encode())
    (folder / "records.json").write_text(json.dumps(records))
