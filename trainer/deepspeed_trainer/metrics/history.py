"""metrics.jsonl: a line a step, each step once however often the run was resumed."""

import array
import json
import os
import statistics
from pathlib import Path
from typing import Any

Line = dict[str, Any]

_RATES = ("tflops", "tflopsPerRank", "samplesPerSecond", "tokensPerSecond", "seconds")


class History:
    def __init__(self, path: Path, resumed_step: int) -> None:
        self._path = path
        self._file = path.open("ab+", buffering=0)
        self.last: Line = {}
        self.forgotten = 0  # steps past the checkpoint
        self._last_begins = length = 0
        with path.open("rb") as file:
            for text in file:
                line = _parsed(text)
                if line and line["step"] <= resumed_step:
                    self.last, self._last_begins, length = line, length, file.tell()
                elif line:
                    self.forgotten += 1
        self._file.truncate(length)
        self._length = length

    def add(self, line: Line) -> None:
        """A line for the same step as the last one replaces it."""
        if line["step"] == self.last.get("step"):
            self._length = self._last_begins
        if self._file.seek(0, os.SEEK_END) > self._length:  # or a stale attempt slipped one in
            self._file.truncate(self._length)
        rest = json.dumps(line, allow_nan=False).encode() + b"\n"
        self.last, self._last_begins, self._length = line, self._length, self._length + len(rest)
        while rest:  # a full disk takes a part, and only then raises
            rest = rest[self._file.write(rest) :]

    def make_durable(self) -> None:
        os.fsync(self._file.fileno())

    def summary(self) -> dict[str, Any]:
        """The last loss, and median rates without the first step, which also warms things up."""
        rates = {name: array.array("d") for name in _RATES}
        with self._path.open("rb") as file:
            for line in filter(None, map(_parsed, file)):
                for name in rates.keys() & line.keys():
                    rates[name].append(line[name])
        medians = {name: statistics.median(v[1:] or v) for name, v in rates.items() if v}
        if "seconds" in medians:  # a result's own are the whole run's
            medians["stepSeconds"] = medians.pop("seconds")
        return {"loss": self.last.get("loss"), **medians}


def _parsed(text: bytes) -> Line | None:
    try:
        return dict(json.loads(text)) if text.endswith(b"\n") else None
    except ValueError:  # cut short by a crash
        return None
