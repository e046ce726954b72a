"""metrics.jsonl: one line per step, however often the run was resumed."""

import array
import json
import statistics
from typing import Any

from deepspeed_trainer.checkpoint.run_directory import METRICS
from deepspeed_trainer.storage.base import Log, Storage

Line = dict[str, Any]

_SUMMARIZED = ("tflops", "tflopsPerRank", "samplesPerSecond", "tokensPerSecond", "seconds")


class History:
    """A run's metrics.jsonl. Opening it drops the lines after the step that the run resumes at."""

    def __init__(self, storage: Storage, resumed_step: int, log: Log | None = None) -> None:
        self._storage = storage
        self.log = log or storage.open_log(METRICS)
        self.rewind(resumed_step)

    def rewind(self, resumed_step: int) -> None:
        """Drop the lines after a step."""
        self.last: Line = {}
        self.dropped_steps = 0
        self._last_offset = 0  # where the last line starts
        self._size = 0
        with self._storage.open(METRICS) as file:
            for text in file:
                line = _parse(text)
                if line and line["step"] <= resumed_step:
                    self.last = line
                    self._last_offset = self._size
                    self._size = file.tell()
                elif line:
                    self.dropped_steps += 1
        self.log.truncate(self._size)

    def add(self, line: Line) -> None:
        """Append a line, or replace the last one if it is for the same step."""
        if line["step"] == self.last.get("step"):
            self._size = self._last_offset
        if self.log.size() > self._size:  # also drops a line that a stale attempt slipped in
            self.log.truncate(self._size)
        data = json.dumps(line, allow_nan=False).encode() + b"\n"
        self.last = line
        self._last_offset = self._size
        self._size += len(data)
        self.log.append(data)

    def summary(self) -> dict[str, Any]:
        """Return the last loss, and median throughput without the first step, a warm-up."""
        series = {name: array.array("d") for name in _SUMMARIZED}
        with self._storage.open(METRICS) as file:
            for line in filter(None, map(_parse, file)):
                for name in series.keys() & line.keys():
                    series[name].append(line[name])
        medians = {name: statistics.median(v[1:] or v) for name, v in series.items() if v}
        if "seconds" in medians:  # in result.json, `seconds` is the duration of the run
            medians["stepSeconds"] = medians.pop("seconds")
        return {"loss": self.last.get("loss"), **medians}


def logged_tokens(storage: Storage) -> dict[int, int]:
    """Return the tokens in each step that metrics.jsonl has a rate for."""
    if not storage.exists(METRICS):
        return {}
    with storage.open(METRICS) as file:
        return {
            line["step"]: round(line.get("tokensPerSecond", 0) * line["seconds"])
            for line in filter(None, map(_parse, file))
            if "seconds" in line
        }


def _parse(text: bytes) -> Line | None:
    try:
        return dict(json.loads(text)) if text.endswith(b"\n") else None
    except ValueError:  # truncated by a crash
        return None
