"""`dsjob init`."""

import datetime
import json
import math
import random
import struct
from pathlib import Path
from typing import Annotated

import typer

from deepspeed_operator.errors import BadInput

TEMPLATES = Path(__file__).with_name("templates")
_WORKLOADS = sorted(path.stem for path in TEMPLATES.glob("*.yaml"))
_COLOURS = {"red": (220, 30, 30), "green": (30, 180, 60), "blue": (40, 60, 220)}
_IMAGE_SIZE = 32  # a multiple of 4, so that a bitmap's rows need no padding


def init(
    workload: Annotated[
        str, typer.Argument(help=", ".join(_WORKLOADS), autocompletion=lambda: _WORKLOADS)
    ],
    name: Annotated[
        str | None, typer.Option(help="Job name. Defaults to the workload's name.")
    ] = None,
) -> None:
    """Print a commented job that is ready to run. Try: dsjob init gpt >job.yaml"""
    if workload not in _WORKLOADS:
        raise BadInput(f"There is no workload {workload}. There are {', '.join(_WORKLOADS)}.")
    text = (TEMPLATES / f"{workload}.yaml").read_text(encoding="utf-8")
    if name is not None:
        from deepspeed_operator.api import manifest

        manifest.load(TEMPLATES / f"{workload}.yaml", {"metadata.name": name})
        text = text.replace(f"  name: {workload}\n", f"  name: {json.dumps(name)}\n", 1)
    if workload in _SAMPLE_WRITERS and not (folder := Path(f"sample-{workload}")).exists():
        try:
            folder.mkdir()
            _SAMPLE_WRITERS[workload](folder)
        except OSError as error:
            raise BadInput(f"Can't write {folder} here: {error.strerror}") from error
        typer.echo(f"Wrote {folder}, with synthetic data for the job to train on.", err=True)
    typer.echo(text, nl=False)


def _write_sample_table(folder: Path) -> None:
    rng = random.Random(0)
    start = datetime.datetime(2024, 1, 1)
    rows = []
    for hour in range(2000):
        temperature = 12 + 6 * math.sin(hour * math.tau / 24) + 4 * math.sin(hour / 50)
        demand = 100 - 3 * temperature + rng.gauss(0, 1)
        rows.append(f"{start + datetime.timedelta(hours=hour)},{temperature:.1f},{demand:.1f}\n")
    (folder / "demand.csv").write_text("time,temperature,demand\n" + "".join(rows))


def _write_sample_images(folder: Path) -> None:
    records = []
    for name, colour in _COLOURS.items():
        # Written by hand as a BMP, since the plain install has no image library.
        pixels = bytes(reversed(colour)) * _IMAGE_SIZE**2
        header = struct.pack(
            "<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, _IMAGE_SIZE, _IMAGE_SIZE, 1, 24
        )
        (folder / f"{name}.bmp").write_bytes(header + pixels)
        for question in ("What colour is it?", "Name the colour."):
            turns = {"user": f"<image> {question}", "assistant": name}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            records.append(json.dumps({"image": f"{name}.bmp", "messages": messages}) + "\n")
    (folder / "colours.jsonl").write_text("".join(records))


def _write_sample_pairs(folder: Path) -> None:
    records = []
    for number in range(2, 22):
        turns = {
            "prompt": ("user", f"What is twice {number}?"),
            "chosen": ("assistant", f"Twice {number} is {2 * number}."),
            "rejected": ("assistant", "Work it out yourself."),
        }
        pair = {key: [{"role": role, "content": text}] for key, (role, text) in turns.items()}
        records.append(json.dumps(pair) + "\n")
    (folder / "pairs.jsonl").write_text("".join(records))


# For the jobs that don't train on built-in synthetic data.
_SAMPLE_WRITERS = {
    "dpo": _write_sample_pairs,
    "forecast": _write_sample_table,
    "vlm": _write_sample_images,
}
