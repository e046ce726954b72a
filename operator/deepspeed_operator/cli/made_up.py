"""Data for the jobs of `dsjob init` whose workloads have no random samples of their own."""

import datetime
import json
import math
import random
import struct
from pathlib import Path

_COLOURS = {"red": (220, 30, 30), "green": (30, 180, 60), "blue": (40, 60, 220)}
_SIDE = 32  # a multiple of 4, so that a bitmap's rows need no padding


def _table(folder: Path) -> None:
    chance, start, rows = random.Random(0), datetime.datetime(2024, 1, 1), []
    for hour in range(2000):
        temperature = 12 + 6 * math.sin(hour * math.tau / 24) + 4 * math.sin(hour / 50)
        demand = 100 - 3 * temperature + chance.gauss(0, 1)
        rows.append(f"{start + datetime.timedelta(hours=hour)},{temperature:.1f},{demand:.1f}\n")
    (folder / "demand.csv").write_text("time,temperature,demand\n" + "".join(rows))


def _pictures(folder: Path) -> None:
    records = []
    for name, colour in _COLOURS.items():
        # A bitmap by hand, as the plain install has no library for images.
        pixels = bytes(reversed(colour)) * _SIDE**2
        header = struct.pack(
            "<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, _SIDE, _SIDE, 1, 24
        )
        (folder / f"{name}.bmp").write_bytes(header + pixels)
        for question in ("What colour is it?", "Name the colour."):
            turns = {"user": f"<image> {question}", "assistant": name}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            records.append(json.dumps({"image": f"{name}.bmp", "messages": messages}) + "\n")
    (folder / "colours.jsonl").write_text("".join(records))


MADE_UP = {"forecast": _table, "vlm": _pictures}
